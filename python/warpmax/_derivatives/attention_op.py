"""The one op for all of attention's derivatives but the usual gradients.

Let `D` be the derivative of attention's outputs along some directions of its inputs, or along
none the outputs themselves. The op gives `D` under the outputs' names, and the gradient of
`sum(grads * D)` under the inputs' names. Its sink has one number for each row. The directions are
stacked, so that one schema serves every order.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import working_type
from .._ops import python_op, vmap
from .._ops.attention import ATTENTION
from .._ops.options import Arguments
from . import by_kernels, by_tiles
from .names import DIRECTIONS, GRADS, INPUTS, OUTPUTS, Tensors, among, with_prefix


def sink_per_row(tensors: Arguments, q: Tensor) -> Arguments:
    if "sink" not in tensors:
        return tensors
    return tensors | {"sink": tensors["sink"][:, None].expand(*q.shape[:-3], -1, q.shape[-3])}


def stacked(directions: Sequence[Tensors]) -> Tensors:
    """As the op's arguments. What a direction lacks is zero."""
    if len(directions) == 1:
        return {DIRECTIONS + name: tensor[None] for name, tensor in directions[0].items()}
    like = {name: tensor for direction in directions for name, tensor in direction.items()}
    return {
        DIRECTIONS + name: torch.stack([d.get(name, torch.zeros_like(t)) for d in directions])
        for name, t in like.items()
    }


def unstacked(arguments: Arguments) -> list[Tensors]:
    stacks = among(arguments, INPUTS, DIRECTIONS)
    return [dict(zip(stacks, each, strict=True)) for each in zip(*stacks.values(), strict=True)]


class Derivative(NamedTuple):
    point: Arguments  # attention's own arguments
    grads: Tensors
    directions: Sequence[Tensors]

    @classmethod
    def of(cls, arguments: Arguments) -> "Derivative":
        point = among(arguments, [*ATTENTION.defaults, "lse_residual"])
        return cls(point, among(arguments, OUTPUTS, GRADS), unstacked(arguments))

    def arguments(self, wanted: Sequence[str]) -> Arguments:
        own = with_prefix(GRADS, self.grads) | stacked(self.directions)
        return self.point | own | {"wanted": " ".join(wanted)}

    def find(self, wanted: Sequence[str]) -> Tensors:
        """In the working precision, unless kernels give it. What is known to be 0 is left out."""
        wanted = [name for name in wanted if self.grads or name in OUTPUTS]
        if not wanted or not all(self.directions):
            return {}
        return DERIVATIVE.dispatch(self.arguments(wanted))


def _zero_results(arguments: Arguments) -> Tensors:
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    shapes = {"out": (*q.shape[:-1], v.shape[-1]), "lse": rows, "probs": (*rows, k.shape[-3])}
    shapes |= {name: tensor.shape for name, tensor in among(arguments, INPUTS).items()}
    wanted = arguments["wanted"].split()
    rounded = ("out", "q", "k", "v") if by_kernels.serve(*Derivative.of(arguments), wanted) else ()
    return {
        name: q.new_zeros(shapes[name], dtype=q.dtype if name in rounded else working_type(q))
        for name in wanted
    }


def _with_seed(point: Arguments) -> Arguments:
    """A backward pass finds it in front of the rows of a flat `lse_residual`."""
    residual = point.get("lse_residual")
    if residual is None or residual.dim() != 1:
        return point
    return point | {"seed": residual[: 8 // residual.element_size()].clone().view(torch.int64)[0]}


def _run(arguments: Arguments) -> Tensors:
    point, grads, directions = Derivative.of(arguments)
    point, wanted = _with_seed(point), arguments["wanted"].split()
    if by_kernels.serve(point, grads, directions, wanted):
        return among(by_kernels.find(point, grads, directions), wanted)
    sums = _zero_results(arguments)
    by_tiles.add_to(sums, point, grads, directions)
    return sums


_TENSORS = [GRADS + name for name in OUTPUTS] + [DIRECTIONS + name for name in INPUTS]
DERIVATIVE = python_op.define(
    "attention_derivative",
    {"wanted": "str"} | dict.fromkeys([*_TENSORS, "lse_residual"], "Tensor?"),
    ATTENTION,
    (*OUTPUTS, *INPUTS),
    _run,
    _zero_results,
)
vmap.register(DERIVATIVE, functools.partial(vmap.by_loop, DERIVATIVE))
