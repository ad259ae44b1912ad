"""Fused scaled, masked and causal softmax for PyTorch."""

from . import megatron as megatron
from . import raw as raw
from ._softmax import (
    scaled_masked_softmax,
    scaled_softmax,
    scaled_upper_triang_masked_softmax,
    softmax,
    softmax_,
    softmax_backward,
)

__version__ = "0.1.0"

__all__ = [
    "scaled_masked_softmax",
    "scaled_softmax",
    "scaled_upper_triang_masked_softmax",
    "softmax",
    "softmax_",
    "softmax_backward",
]
