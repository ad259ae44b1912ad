"""Attention's derivatives that have no kernel, by PyTorch's ops, tile by tile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _reference
from .._arguments import working_type
from .._ops import python_op
from .._ops.attention import DROPOUT_FACTORS
from .._ops.options import OPTIONS, Arguments
from .names import INPUTS, OUTPUTS, Tensors, among
from .tiles import Tile, tiles_of

_SCORE_RULES = [name for name in OPTIONS if name not in ("hide", "ranges", "hide_blocks")]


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
        drawn = DROPOUT_FACTORS.dispatch(point | place | {"dtype": q.dtype})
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


def _of_tile(
    tile: Tile, point: Arguments, grads: Tensors, directions: Sequence[Tensors], wanted: list[str]
) -> Tensors:
    work = working_type(point["q"])

    def parts(tensors: Tensors) -> Tensors:
        return {n: tile.part(n, t.detach()).to(work, copy=True) for n, t in tensors.items()}

    inputs = parts(among(point, INPUTS))
    varied = {*wanted, *(name for direction in directions for name in direction)}
    for name, tensor in inputs.items():
        tensor.requires_grad_(name in varied)
    outputs = _attend(point, tile, inputs, {*grads, *wanted} & {*OUTPUTS})
    for direction in directions:
        outputs = _along(outputs, inputs, parts(direction))
    gradients = _gradients(outputs, among(inputs, wanted), parts(grads), again=False)
    return {name: tensor.detach() for name, tensor in among(outputs | gradients, wanted).items()}


def add_to(sums: Tensors, point: Arguments, grads: Tensors, directions: Sequence[Tensors]) -> None:
    """Those results of `attention_op.py` that `sums` names."""
    for tile in tiles_of(point):
        with python_op.own_graph(point["q"].device):
            found = _of_tile(tile, point, grads, directions, list(sums))
        for name, tensor in found.items():
            tile.part(name, sums[name]).add_(tensor)
