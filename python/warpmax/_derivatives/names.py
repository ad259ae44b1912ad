"""The names by which attention's inputs and outputs travel among its derivatives."""

from collections.abc import Sequence

from torch import Tensor

from .._ops.attention import BACKWARD
from .._ops.options import Arguments

Tensors = dict[str, Tensor]

INPUTS = ("q", "k", "v", "bias", "alibi_slopes", "sink")
OUTPUTS = ("out", "lse", "probs")
# An op's arguments and results are named for an output or an input, after one of these.
GRADS, DIRECTIONS, TANGENTS = "grad_", "along_", "tangent_"
INPUT_OF_GRADIENT = dict(zip(BACKWARD.results, ("q", "k", "v", "bias", "sink"), strict=True))


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def among(arguments: Arguments, names: Sequence[str], prefix: str = "") -> Arguments:
    return {name: arguments[prefix + name] for name in names if prefix + name in arguments}
