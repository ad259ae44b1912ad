"""transformers' two losses over a vocabulary, with no fp32 copy of the logits."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from .._loss import cross_entropy


def masked_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **model_keywords: Any,
) -> Tensor:
    """Models pass on all their own keywords, which transformers' losses do not read either."""
    if logits.shape[-1] != vocab_size:
        logits = logits.reshape(-1, vocab_size)
    if labels.numel() * vocab_size == logits.numel():
        labels = labels.reshape(logits.shape[:-1])
    loss = cross_entropy(
        logits,
        labels.to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    ).float()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **model_keywords: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return masked_lm_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


# A pickled model names these functions, so they stay where they are.
_FUSED = {ForCausalLMLoss: causal_lm_loss, ForMaskedLMLoss: masked_lm_loss}


def fuse(wrapped: nn.Module) -> None:
    models = list(_outermost_models(wrapped)) if isinstance(wrapped, nn.Module) else []
    if not models:
        raise TypeError(
            f"model got {type(wrapped).__name__}; it takes a transformers model, or a module that "
            "wraps one"
        )
    refusals = [_refusal(model) for model in models]
    if all(refusals):
        raise ValueError(refusals[0])
    for model, refusal in zip(models, refusals, strict=True):
        if not refusal:
            model.loss_function = _FUSED.get(model.loss_function, model.loss_function)


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
        return
    for child in module.children():
        yield from _outermost_models(child)


def _refusal(model: PreTrainedModel) -> str | None:
    name = type(model).__name__
    if not _forward_reads(type(model), "loss_function"):
        return (
            f"{name} never calls its loss_function, so it has no loss to replace; call it without "
            "labels, and give its logits to warpmax.cross_entropy"
        )
    loss = model.loss_function
    if loss not in (*_FUSED, *_FUSED.values()):
        return (
            f"{name}'s loss is {getattr(loss, '__name__', loss)}; fuse_loss replaces "
            "ForCausalLMLoss and ForMaskedLMLoss"
        )
    return None


def _forward_reads(model_class: type, attribute: str) -> bool:
    """Itself, or through the methods that it names, those of base classes too."""
    pending = [inspect.getattr_static(model_class, "forward")]
    seen: set[str] = set()
    while pending:
        code = getattr(inspect.unwrap(pending.pop()), "__code__", None)
        names = set(code.co_names if code else ()) - seen
        if attribute in names:
            return True
        seen |= names
        members = (vars(base).get(name) for base in model_class.__mro__ for name in names)
        pending += filter(inspect.isfunction, members)
    return False
