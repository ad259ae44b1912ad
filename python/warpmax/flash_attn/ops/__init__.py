"""flash-attn's ops other than attention."""

from . import triton as triton
