"""flash-attn's losses."""

from . import cross_entropy as cross_entropy
