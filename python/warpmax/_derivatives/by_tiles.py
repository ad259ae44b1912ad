"""The op for attention's derivatives that have no kernel. It runs PyTorch's ops, tile by tile.

Let `D` be the derivative of attention's outputs along some directions of its inputs, or along
none the outputs themselves. The op gives `D` under the outputs' names, and the gradient of
`sum(grads * D)` under the inputs' names. Its sink has one number for each row.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _reference
from .._arguments import working_type
from .._ops import python_op, vmap
from .._ops.attention import ATTENTION, DROPOUT_FACTORS
from .._ops.options import OPTIONS, Arguments
from .tiles import Tile, tiles_of

Tensors = dict[str, Tensor]

INPUTS = ("q", "k", "v", "bias", "alibi_slopes", "sink")
OUTPUTS = ("out", "lse", "probs")
# The op's arguments are named for an output or an input, after one of these. The directions are
# stacked, so that one schema serves every order.
GRADS, DIRECTIONS = "grad_", "along_"
_SCORE_RULES = [name for name in OPTIONS if name not in ("hide", "ranges", "hide_blocks")]


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def among(arguments: Arguments, names: Sequence[str], prefix: str = "") -> Arguments:
    return {name: arguments[prefix + name] for name in names if prefix + name in arguments}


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

    def find(self, wanted: Sequence[str]) -> Tensors:
        """In the working precision. What is known to be zero is left out."""
        wanted = [name for name in wanted if self.grads or name in OUTPUTS]
        if not wanted or not all(self.directions):
            return {}
        arguments = self.point | with_prefix(GRADS, self.grads) | {"wanted": " ".join(wanted)}
        return DERIVATIVE.dispatch(arguments | stacked(self.directions))


def _zero_results(arguments: Arguments) -> Tensors:
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    shapes = {"out": (*q.shape[:-1], v.shape[-1]), "lse": rows, "probs": (*rows, k.shape[-3])}
    shapes |= {name: tensor.shape for name, tensor in among(arguments, INPUTS).items()}
    work = working_type(q)
    return {name: q.new_zeros(shapes[name], dtype=work) for name in arguments["wanted"].split()}


def _seed(point: Arguments) -> Tensor:
    """A backward pass finds it in front of the rows of a flat `lse_residual`."""
    residual = point.get("lse_residual")
    if residual is None or residual.dim() != 1:
        return point["seed"]
    return residual[: 8 // residual.element_size()].clone().view(torch.int64)[0]


def _attend(point: Arguments, tile: Tile, inputs: Tensors, outputs: set[str]) -> Tensors:
    """Its `lse` is right only up to a constant, which no derivative sees."""
    options: Arguments = {
        name: tile.part(name, value) if isinstance(value, Tensor) else value
        for name, value in among(point, _SCORE_RULES).items()
    } | inputs
    q, k, v, sink = options.pop("q"), options.pop("k"), options.pop("v"), options.pop("sink", None)
    window = options.pop("left", None), options.pop("right", None)
    has_dropout = options.pop("dropout_p")
    score = _reference.scores(
        _reference.products(q, k),
        hide=tile.hidden(point),
        window=window,
        align=tile.diagonal,
        **options,
    )

    probs = _reference.probabilities(score, sink)
    if has_dropout:
        place = {"first": [part.start for part in tile.scores], "size": list(probs.shape)}
        drawn = DROPOUT_FACTORS.dispatch(point | place | {"seed": _seed(point), "dtype": q.dtype})
        probs = probs * drawn["factors"]
    found = {"probs": probs}
    if "out" in outputs:
        found["out"] = _reference.weighted_values(probs, v)
    if "lse" in outputs:
        # Beside huge scores, the gradient of logsumexp would lose the row's sum to rounding.
        shift = _reference.log_sum_exp(score, sink).detach().nan_to_num(0, 0, 0)
        sink = None if sink is None else sink - shift
        found["lse"] = _reference.log_sum_exp(score - shift[..., None], sink)
    return among(found, sorted(outputs))


def _gradients(outputs: Tensors, inputs: Tensors, grads: Tensors, again: bool = True) -> Tensors:
    """Zeros are left out. With `again`, they can be differentiated."""
    names = [name for name in outputs if name in grads and outputs[name].requires_grad]
    if not names or not inputs:
        return {}
    found = torch.autograd.grad(
        [outputs[name] for name in names],
        list(inputs.values()),
        [grads[name] for name in names],
        create_graph=again,
        allow_unused=True,
    )
    return {name: grad for name, grad in zip(inputs, found, strict=True) if grad is not None}


def _along(outputs: Tensors, inputs: Tensors, direction: Tensors) -> Tensors:
    """By two reverse passes, since forward mode may be in use already, and does not nest."""
    grads = {name: torch.zeros_like(t, requires_grad=True) for name, t in outputs.items()}
    gradients = _gradients(outputs, among(inputs, list(direction)), grads)
    return _gradients(gradients, grads, direction)


def _of_tile(call: Derivative, tile: Tile, wanted: list[str], work: torch.dtype) -> Tensors:
    def parts(tensors: Tensors) -> Tensors:
        return {n: tile.part(n, t.detach()).to(work, copy=True) for n, t in tensors.items()}

    inputs = parts(among(call.point, INPUTS))
    varied = {*wanted, *(name for direction in call.directions for name in direction)}
    for name, tensor in inputs.items():
        tensor.requires_grad_(name in varied)
    outputs = _attend(call.point, tile, inputs, {*call.grads, *wanted} & {*OUTPUTS})
    for direction in call.directions:
        outputs = _along(outputs, inputs, parts(direction))
    gradients = _gradients(outputs, among(inputs, wanted), parts(call.grads), again=False)
    return {name: tensor.detach() for name, tensor in among(outputs | gradients, wanted).items()}


def _run(arguments: Arguments) -> Tensors:
    call, sums = Derivative.of(arguments), _zero_results(arguments)
    work = next(iter(sums.values())).dtype
    for tile in tiles_of(arguments):
        with python_op.own_graph(arguments["q"].device):
            found = _of_tile(call, tile, list(sums), work)
        for name, tensor in found.items():
            tile.part(name, sums[name]).add_(tensor)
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
