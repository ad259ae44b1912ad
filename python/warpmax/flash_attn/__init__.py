"""flash-attn 2's modules and functions, with its names, argument order and conventions.

The causal rule and `window_size` are bottom-right. A negative window bound and a softcap of 0
mean none. With `return_attn_probs` each returns `(out, lse, probs)`; see `flash_attn_func`.

Example:
    >>> from warpmax.flash_attn import flash_attn_func
    >>> q = k = v = torch.randn(2, 16, 4, 64)
    >>> flash_attn_func(q, k, v, causal=True).shape
    torch.Size([2, 16, 4, 64])
"""

from . import bert_padding as bert_padding
from . import layers as layers
from . import losses as losses
from . import ops as ops
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

# The release of flash-attn whose signatures these are. Its users choose their arguments by it.
__version__ = "2.8.3"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
