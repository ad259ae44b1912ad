"""From the few sums over each token's logits to its losses."""

from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .._ops.op import Results
from .._ops.options import Arguments, read_options
from .._ops.token_sums import SUMS
from .group import across_ranks, merged, read_group


def check_plain(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        _arguments.check_tensor(tensor, name)
        if _arguments.is_dtensor(tensor):
            raise TypeError(
                f"{name} got a DTensor; pass {name}.to_local(), with group= if the vocabulary "
                "is split"
            )


def read_call(
    logits: Tensor,
    target: Tensor,
    *,
    group: Any,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
) -> Arguments:
    """Checks the Python values of a call, and names them as `Tokens` and the ops take them."""
    check_plain(logits=logits, target=target)
    in_place = _arguments.flag(inplace_backward, "inplace_backward")
    call: Arguments = read_group(group) | {
        "logits": logits,
        "target": target,
        "ignore_index": _arguments.integer(ignore_index, "ignore_index"),
        "label_smoothing": _arguments.number(label_smoothing, "label_smoothing"),
        "z_loss": _arguments.number(z_loss, "z_loss"),
        "overwrites": in_place
        and not (torch.compiler.is_compiling() or torch.jit._trace.is_tracing()),
    }
    if not 0 <= call["label_smoothing"] <= 1:
        raise ValueError(f"label_smoothing got {label_smoothing}; it takes a share from 0 to 1")
    if not 0 <= call["z_loss"] < torch.inf:
        raise ValueError(f"z_loss got {z_loss}; it takes a finite number that is at least 0")
    return read_options(logits, {"scale": scale, "softcap": softcap}, call)


def read_weight(weight: Tensor, classes: int, like: Tensor, call: Arguments) -> Tensor:
    """That of the whole vocabulary, in the working precision. `classes` counts this rank's."""
    check_plain(weight=weight)
    if not weight.is_floating_point():
        raise TypeError(f"weight got {weight.dtype}; it takes a floating type")
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight requires a gradient; as in PyTorch, it takes a constant")
    if weight.device != like.device:
        raise ValueError(f"weight is on {weight.device}; it must be on {like.device}")
    weight = weight.to(_arguments.working_type(like))
    if weight.shape == (classes * call["ranks"],):
        return weight
    if weight.shape != (classes,):
        raise ValueError(
            f"weight got shape {list(weight.shape)}; it takes one number for each class, "
            f"[{classes * call['ranks']}]"
        )
    others = (call["rank"] * classes, (call["ranks"] - 1 - call["rank"]) * classes)
    return across_ranks(torch.nn.functional.pad(weight, others), "sum", call)


def shares(call: Arguments) -> Tensor:
    """What each token counts for in a mean."""
    target = call["target"].long()
    counted = target != call["ignore_index"]
    if "weight" not in call:
        return counted
    ids = target.clamp(0, call["weight"].shape[0] - 1).flatten()
    return call["weight"].index_select(0, ids).view_as(target).where(counted, 0)


class Tokens:
    """The tokens of a call that `read_call` has read. An ignored token's results are all 0.

    With `any_target`, one that is no class is not refused, and has a `target_score` of 0.
    """

    def __init__(self, call: Arguments, *, entropy: bool = False, any_target: bool = False) -> None:
        self.call = call
        own = (1, *call["logits"].shape)[-1]
        self.classes, first = own * call["ranks"], own * call["rank"]
        arguments = {name: value for name, value in call.items() if name in SUMS.defaults} | {
            "first_class": first,
            "classes": None if any_target else self.classes,
            "with_score_sum": bool(call["label_smoothing"] != 0),
            "with_moment": entropy,
        }
        if "weight" in call and arguments["with_score_sum"]:
            arguments["class_weight"] = call["weight"][first : first + own]
        sums = self.own_sums(arguments)
        if "group" in call:
            weights: Any = arguments.get("class_weight")
            sums = merged(sums, own if weights is None else weights.sum(), call)
        self.sums = sums
        self.target = call["target"].long()
        self.weight_sum = sums["weight_sum"].masked_fill(self.target == call["ignore_index"], 1)
        self.log_sum = self.weight_sum.log()

    def own_sums(self, arguments: Arguments) -> Results:
        return SUMS(arguments)

    def has_class(self) -> Tensor:
        return (self.target >= 0) & (self.target < self.classes)

    def log_probs(self) -> Tensor:
        """The maximum comes off first, or a huge one would swallow the sum."""
        return self.sums["target_score"] - self.sums["max"] - self.log_sum

    def entropy(self) -> Tensor:
        return self.log_sum - self.sums["moment"] / self.weight_sum

    def z_losses(self) -> Tensor:
        return self.call["z_loss"] * (self.sums["max"] + self.log_sum).square()

    def losses(self, log_probs: Tensor | None = None) -> Tensor:
        weight, smoothing = self.call.get("weight"), self.call["label_smoothing"]
        losses = 0 - (self.log_probs() if log_probs is None else log_probs)
        if weight is not None:
            losses = losses * shares(self.call)
        if smoothing != 0:
            total = self.classes if weight is None else weight.sum()
            uniform = (total * self.log_sum - self.sums["score_sum"]) / self.classes
            losses = (1 - smoothing) * losses + smoothing * uniform
        return losses + self.z_losses() if self.call["z_loss"] != 0 else losses


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction got {reduction!r}; it takes 'mean', 'sum' or 'none'")


def reduced(losses: Tensor, reduction: str, call: Arguments) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = shares(call).sum()
    # A mean of no tokens is NaN, which must not reach the gradients.
    return losses.sum().where(count != 0, torch.nan) / count
