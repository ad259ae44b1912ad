"""The kernels under their Transformer Engine and FlagGems names, with no autograd.

Forward functions take `(x, [mask,] scale)` and backward functions `(grad, y, scale)`. `scale` is a
number or a 0-dim tensor. Every function returns a new tensor and leaves its arguments unchanged.

Example:
    >>> y = warpmax.raw.scaled_softmax_forward(torch.zeros(2), 2.0)
    >>> warpmax.raw.scaled_softmax_backward(torch.tensor([1.0, 0.0]), y, 2.0)
    tensor([ 0.5000, -0.5000])
"""

from torch import Tensor

from ._ops.extension import native as _native

__all__ = [
    "scaled_aligned_causal_masked_softmax_backward",
    "scaled_aligned_causal_masked_softmax_forward",
    "scaled_masked_softmax_backward",
    "scaled_masked_softmax_forward",
    "scaled_softmax_backward",
    "scaled_softmax_forward",
    "scaled_upper_triang_masked_softmax_backward",
    "scaled_upper_triang_masked_softmax_forward",
]


def scaled_softmax_forward(x: Tensor, scale: float | Tensor) -> Tensor:
    """`softmax(x * scale)` over the last dimension.

    Example:
        >>> scaled_softmax_forward(torch.tensor([0.0, 8.0]), 0.125)
        tensor([0.2689, 0.7311])
    """
    return _native.scaled_softmax_forward(x, scale)


def scaled_softmax_backward(grad: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    """The gradient of `x`, from the forward function's result `y` and its gradient.

    Example:
        >>> scaled_softmax_backward(torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5]), 2.0)
        tensor([ 0.5000, -0.5000])
    """
    return _native.scaled_softmax_backward(grad, y, scale)


def scaled_masked_softmax_forward(x: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    """`softmax(x * scale)`, with 0 where `mask`, which is broadcast, is True.

    Example:
        >>> scaled_masked_softmax_forward(torch.zeros(3), torch.tensor([False, False, True]), 2.0)
        tensor([0.5000, 0.5000, 0.0000])
    """
    return _native.scaled_masked_softmax_forward(x, mask, scale)


def scaled_masked_softmax_backward(grad: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    """The gradient of `x`. It is 0 wherever `y` is, so it needs no mask.

    Example:
        >>> y = torch.tensor([0.5, 0.5, 0.0])
        >>> scaled_masked_softmax_backward(torch.tensor([1.0, 0.0, 9.0]), y, 2.0)
        tensor([ 0.5000, -0.5000,  0.0000])
    """
    return _native.scaled_masked_softmax_backward(grad, y, scale)


def scaled_upper_triang_masked_softmax_forward(x: Tensor, scale: float | Tensor) -> Tensor:
    """Causal `softmax(x * scale)`, for `x` of shape `[N, S, S]`.

    Example:
        >>> scaled_upper_triang_masked_softmax_forward(torch.zeros(1, 2, 2), 2.0)
        tensor([[[1.0000, 0.0000],
                 [0.5000, 0.5000]]])
    """
    return _native.scaled_upper_triang_masked_softmax_forward(x, scale)


def scaled_upper_triang_masked_softmax_backward(
    grad: Tensor, y: Tensor, scale: float | Tensor
) -> Tensor:
    """The gradient of `x`, which is 0 above the diagonal.

    Example:
        >>> y = torch.tensor([[[1.0, 0.0], [0.5, 0.5]]])
        >>> scaled_upper_triang_masked_softmax_backward(torch.eye(2)[None], y, 2.0)
        tensor([[[ 0.0000,  0.0000],
                 [-0.5000,  0.5000]]])
    """
    return _native.scaled_upper_triang_masked_softmax_backward(grad, y, scale)


def scaled_aligned_causal_masked_softmax_forward(x: Tensor, scale: float | Tensor) -> Tensor:
    """Causal `softmax(x * scale)`, for `x` of shape `[..., Sq, Sk]`. The last query sees all keys.

    Example:
        >>> scaled_aligned_causal_masked_softmax_forward(torch.zeros(2, 3), 2.0)
        tensor([[0.5000, 0.5000, 0.0000],
                [0.3333, 0.3333, 0.3333]])
    """
    return _native.scaled_aligned_causal_masked_softmax_forward(x, scale)


def scaled_aligned_causal_masked_softmax_backward(
    grad: Tensor, y: Tensor, scale: float | Tensor
) -> Tensor:
    """The gradient of `x`, which is 0 above the diagonal through the bottom right corner.

    Example:
        >>> y = torch.tensor([[0.5, 0.5]])
        >>> scaled_aligned_causal_masked_softmax_backward(torch.tensor([[1.0, 0.0]]), y, 2.0)
        tensor([[ 0.5000, -0.5000]])
    """
    return _native.scaled_aligned_causal_masked_softmax_backward(grad, y, scale)
