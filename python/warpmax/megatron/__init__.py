"""Megatron's softmax and core attention on warpmax's kernels. It imports without Megatron."""

from ._core_attention import DotProductAttention
from ._fused_softmax import (
    FusedScaleMaskSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from ._patch import PatchReport, patch

__all__ = [
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "PatchReport",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "patch",
]
