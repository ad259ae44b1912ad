"""What flash-attn writes in Triton, under its names. None of it needs Triton here."""

from . import cross_entropy as cross_entropy
from . import rotary as rotary
