"""Megatron's fused softmax on warpmax's kernels. This module does not import Megatron."""

from ._fused_softmax import (
    FusedScaleMaskSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from ._patch import PatchReport, patch

__all__ = [
    "FusedScaleMaskSoftmax",
    "PatchReport",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "patch",
]
