"""The registered ops, and the shape of their arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._extension import native

direct_softmax = native.softmax  # past autograd, and cheaper to call than torch.ops
softmax = torch.ops.warpmax.softmax.default
softmax_in_place = torch.ops.warpmax.softmax_.default
softmax_backward = torch.ops.warpmax.softmax_backward.default
softmax_backward_into = torch.ops.warpmax.softmax_backward_into.default
direct_attention = native.attention
differentiable_attention = native.differentiable_attention
differentiable_sequence_first_attention = native.differentiable_sequence_first_attention
attention = torch.ops.warpmax.attention.default
attention_backward = torch.ops.warpmax.attention_backward.default


class Options(NamedTuple):
    """The run of arguments that the ops share."""

    hide: Tensor | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    seed: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    dropout_p: float = 0.0
    left: int | None = None
    right: int | None = None
    top_left: bool = False


class Packing(NamedTuple):
    """The run of arguments that makes attention ragged."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0


DENSE = tuple(Packing())
TENSOR_OPTIONS = Options._fields.index("scale")  # they come first
BIAS = Options._fields.index("bias")
SINK = Options._fields.index("sink")
