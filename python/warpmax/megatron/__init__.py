"""Megatron's softmax, core attention and loss on warpmax's kernels. It imports without Megatron."""

from ._core_attention import DotProductAttention
from ._fused_softmax import (
    FusedScaleMaskSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from ._loss import fuse_loss, vocab_parallel_cross_entropy
from ._patch import PatchReport, patch

__all__ = [
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "PatchReport",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "fuse_loss",
    "patch",
    "vocab_parallel_cross_entropy",
]
