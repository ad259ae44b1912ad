"""Megatron's loss over a vocabulary that is split among the tensor-parallel ranks."""

from collections.abc import Sequence

from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup

from .._loss.tokens import Tokens, read_call

# Settings that only Megatron's or Transformer Engine's own loss honours.
_OF_OTHER_LOSSES = ("batch_invariant_mode", "cross_entropy_mxfp8_grad")


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: ProcessGroup | None = None,
    batch_invariant_tp_shards: int | None = None,
) -> Tensor:
    """Megatron's function of this name: each token's loss, in float32. The logits stay as they are.

    Example:
        >>> vocab_parallel_cross_entropy(torch.zeros(1, 1, 4), torch.tensor([[3]]))
        tensor([[1.3863]])
    """
    if batch_invariant_tp_shards is not None:
        raise ValueError("batch_invariant_tp_shards needs Megatron's own loss; ours takes None")
    if tp_group is None and distributed.is_initialized():
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        tp_group = get_tensor_model_parallel_group()
    call = read_call(
        vocab_parallel_logits,
        target,
        ignore_index=-(2**63),
        label_smoothing=label_smoothing,
        group=tp_group,
    )
    if call["label_smoothing"] != 0:  # Megatron spreads it over the classes other than the target
        classes = vocab_parallel_logits.shape[-1] * call["ranks"]
        call["label_smoothing"] *= classes / (classes - 1)
    tokens = Tokens(call, any_target=True)
    # Its data has padding with such targets, whose finite losses a mask takes away later.
    return tokens.losses(tokens.log_probs().where(tokens.has_class(), -tokens.log_sum)).float()


def _loss_of_model(logits: Tensor, labels: Tensor, tp_group: ProcessGroup | None = None) -> Tensor:
    """A pickled model names this function, so it stays where it is."""
    return vocab_parallel_cross_entropy(logits, labels, tp_group=tp_group)


def fuse_loss(model: nn.Module | Sequence[nn.Module]) -> None:
    """Gives a Megatron language model, wrapped or as a list of chunks, the fused loss.

    Example:
        >>> fuse_loss(torch.nn.Linear(2, 2))
        Traceback (most recent call last):
        TypeError: model got Linear; it takes a Megatron model with vocab_parallel_cross_entropy
    """
    chunks = model if isinstance(model, list | tuple) else [model]
    parts = [part for chunk in chunks if isinstance(chunk, nn.Module) for part in chunk.modules()]
    models = [part for part in parts if "vocab_parallel_cross_entropy" in vars(part)]
    if not models:
        raise TypeError(
            f"model got {type(model).__name__}; it takes a Megatron model with "
            "vocab_parallel_cross_entropy"
        )
    for setting in _OF_OTHER_LOSSES:
        if any(getattr(found.config, setting, False) for found in models):
            raise ValueError(f"the model's config has {setting}, which needs the loss that it has")
    for found in models:
        vars(found)["vocab_parallel_cross_entropy"] = _loss_of_model
