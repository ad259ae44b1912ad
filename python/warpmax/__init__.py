"""Fused scaled, masked and causal softmax, its losses, and flash attention, for PyTorch."""

from . import _derivatives as _derivatives
from . import distributed as distributed
from . import flash_attn as flash_attn
from . import masks as masks
from . import megatron as megatron
from . import raw as raw
from . import transformers as transformers
from ._attention import attention, attention_varlen
from ._cache import attention_cached
from ._loss import cross_entropy, linear_cross_entropy, log_probs
from ._sdpa import scaled_dot_product_attention
from ._softmax import (
    log_softmax,
    scaled_masked_softmax,
    scaled_softmax,
    scaled_upper_triang_masked_softmax,
    softmax,
    softmax_,
    softmax_backward,
)
from ._switch import enable

__version__ = "0.2.0"

__all__ = [
    "attention",
    "attention_cached",
    "attention_varlen",
    "cross_entropy",
    "enable",
    "linear_cross_entropy",
    "log_probs",
    "log_softmax",
    "scaled_dot_product_attention",
    "scaled_masked_softmax",
    "scaled_softmax",
    "scaled_upper_triang_masked_softmax",
    "softmax",
    "softmax_",
    "softmax_backward",
]
