"""The public losses over a vocabulary."""

from typing import Any, Literal

from torch import Tensor
from torch.distributed import ProcessGroup

from .. import _arguments
from .linear import linear_losses
from .plain import is_plain, plain_loss
from .tokens import Tokens, check_plain, check_reduction, read_call, read_weight, reduced

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The loss in float32 (float64 for float64), with no copy of the logits and no probabilities.

    `weight`, `ignore_index`, `reduction` and `label_smoothing` mean what they do in PyTorch.

    Args:
        logits: `[..., V]`, with the classes last.
        target: `[...]`, class ids in int64 or int32.
        scale: Multiplies the logits.
        softcap: Then bounds them to `softcap * tanh(score / softcap)`.
        z_loss: Times the square of its log-sum-exp, it is added to each counted token's loss.
        inplace_backward: Permits the backward pass to write the gradient over the logits.
        group: Each of its ranks holds an equal run of the classes, in rank order.

    Example:
        >>> warpmax.cross_entropy(torch.zeros(2, 3, 4), torch.tensor([[0, 1, 2], [3, -100, -100]]))
        tensor(1.3863)
    """
    check_reduction(reduction)
    call = read_call(
        logits,
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        scale=scale,
        softcap=softcap,
        z_loss=z_loss,
        inplace_backward=inplace_backward,
        group=group,
    )
    if weight is not None:
        call["weight"] = read_weight(weight, (1, *logits.shape)[-1], logits, call)
    if is_plain(call):
        return plain_loss(call, reduction)
    return reduced(Tokens(call).losses(), reduction, call)


def log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    group: ProcessGroup | None = None,
    return_entropy: bool = False,
) -> Any:
    """Each target's log-probability, or `(log_probs, entropy)`. An ignored token's are 0.

    The arguments and the results' type are those of `cross_entropy`. Both have derivatives.

    Example:
        >>> warpmax.log_probs(torch.zeros(2, 4), torch.tensor([3, -100]), return_entropy=True)
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    with_entropy = _arguments.flag(return_entropy, "return_entropy")
    call = read_call(
        logits, target, ignore_index=ignore_index, scale=scale, softcap=softcap, group=group
    )
    tokens = Tokens(call, entropy=with_entropy)
    return (tokens.log_probs(), tokens.entropy()) if with_entropy else tokens.log_probs()


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`cross_entropy` of `input @ linear_weight.T + linear_bias`, a chunk of tokens at a time.

    `input` is `[..., D]` and `linear_weight` is `[V, D]`. With `group`, each rank has all of
    `input`, and gets all of its gradient.

    Example:
        >>> warpmax.linear_cross_entropy(torch.ones(2, 8), torch.ones(4, 8), torch.tensor([0, 3]))
        tensor(1.3863)
    """
    layer = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        layer["linear_bias"] = linear_bias
    check_plain(**layer, target=target)
    check_reduction(reduction)
    layer = {name: _arguments.autocast(tensor) for name, tensor in layer.items()}
    _check_layer(layer, target)
    input = layer["input"] = layer["input"].reshape(target.numel(), input.shape[-1])
    call = layer | read_call(
        input,
        target.flatten(),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        scale=scale,
        softcap=softcap,
        z_loss=z_loss,
        group=group,
    )
    if weight is not None:
        call["weight"] = read_weight(weight, linear_weight.shape[0], input, call)
    losses = linear_losses(call, per_token=reduction == "none")
    return losses.view(target.shape) if reduction == "none" else reduced(losses, reduction, call)


def _check_layer(layer: dict[str, Tensor], target: Tensor) -> None:
    input, weight = layer["input"], layer["linear_weight"]
    if input.dtype not in _arguments.FLOAT_TYPES:
        raise TypeError(f"input got {input.dtype}; it takes one of {_arguments.FLOAT_TYPES}")
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(
            f"linear_weight got shape {list(weight.shape)}; it takes [V, D], with V at least 1"
        )
    shapes = {"input": (*target.shape, weight.shape[1]), "linear_bias": (weight.shape[0],)}
    for name, tensor in (layer | {"target": target}).items():
        if name in layer and tensor.dtype != input.dtype:
            raise TypeError(f"{name} got {tensor.dtype}; it takes input's {input.dtype}")
        if tensor.device != input.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {input.device}")
        if name in shapes and tensor.shape != shapes[name]:
            raise ValueError(
                f"{name} got shape {list(tensor.shape)}; with target {list(target.shape)} and "
                f"linear_weight {list(weight.shape)} it takes {list(shapes[name])}"
            )
