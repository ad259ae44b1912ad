"""The kernels under their Transformer Engine and FlagGems names, with no autograd.

Forward functions take `(x, [mask,] scale)` and backward functions `(grad, y, scale)`. `scale` is a
number or a 0-dim tensor. Every function returns a new tensor and leaves its arguments unchanged.

Example:
    >>> warpmax.raw.scaled_upper_triang_masked_softmax_forward(torch.zeros(1, 2, 2), 0.125)
    tensor([[[1.0000, 0.0000],
             [0.5000, 0.5000]]])
"""

from collections.abc import Callable

from torch import Tensor

from ._extension import native as _native

_Forward = Callable[[Tensor, float | Tensor], Tensor]
_MaskedForward = Callable[[Tensor, Tensor | None, float | Tensor], Tensor]
_Backward = Callable[[Tensor, Tensor, float | Tensor], Tensor]

scaled_softmax_forward: _Forward = _native.scaled_softmax_forward
scaled_softmax_backward: _Backward = _native.scaled_softmax_backward
scaled_masked_softmax_forward: _MaskedForward = _native.scaled_masked_softmax_forward
scaled_masked_softmax_backward: _Backward = _native.scaled_masked_softmax_backward
scaled_upper_triang_masked_softmax_forward: _Forward = (
    _native.scaled_upper_triang_masked_softmax_forward
)
scaled_upper_triang_masked_softmax_backward: _Backward = (
    _native.scaled_upper_triang_masked_softmax_backward
)
scaled_aligned_causal_masked_softmax_forward: _Forward = (
    _native.scaled_aligned_causal_masked_softmax_forward
)
scaled_aligned_causal_masked_softmax_backward: _Backward = (
    _native.scaled_aligned_causal_masked_softmax_backward
)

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
