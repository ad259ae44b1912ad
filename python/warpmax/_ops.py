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
attention = torch.ops.warpmax.attention.default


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


TENSOR_OPTIONS = Options._fields.index("scale")  # they come first
BIAS = Options._fields.index("bias")
SINK = Options._fields.index("sink")
