"""flash-attn's layers."""

from . import rotary as rotary
