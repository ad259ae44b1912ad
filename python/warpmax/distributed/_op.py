"""The passes and their exchange as a pair of ops, which autograd and the compiler take whole.

Their arguments are those of attention's ops, after the group's name, the layout and the exchange.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import _resolve_process_group

from .._derivatives import autograd
from .._derivatives.attention import sum_per_head
from .._ops import python_op
from .._ops.attention import AND_MAXIMA, ATTENTION, BACKWARD
from .._ops.op import Op, Results, Signature
from .._ops.options import Arguments
from ._exchanges import EXCHANGES
from ._passes import Backward, Forward

NO_FORWARD_MODE = (
    "warpmax.distributed.attention has a forward-mode derivative only with exchange='all_to_all', "
    "and not compiled"
)
_SPLIT = dict.fromkeys(("group", "layout", "exchange"), "str")


def _define(
    local: Op,
    flags: dict[str, str],
    results: list[str],
    run: Callable[[Arguments, Any, Any, str], Results],
    shapes: Callable[[Arguments], Results],
) -> Signature:
    def kernel(arguments: Arguments) -> Results:
        group, layout, exchange = map(arguments.pop, _SPLIT)
        with torch.no_grad():
            return run(arguments, _resolve_process_group(group), layout, exchange)

    return python_op.define(
        f"distributed_{local.name}", _SPLIT | flags, local, results, kernel, shapes
    )


def _seed_copy(arguments: Arguments) -> Results:
    """A seed may be drawn again for the backward pass. Only a result is sure to be the one used."""
    return {"seed": arguments["seed"].clone()} if "seed" in arguments else {}


def _forward(arguments: Arguments, group: Any, layout: Any, exchange: str) -> Results:
    work = Forward(arguments, layout, group.rank(), group.size())
    EXCHANGES[exchange](work, arguments["k"], arguments["v"], group)
    return work.results() | _seed_copy(arguments)


def _forward_shapes(arguments: Arguments) -> Results:
    op = AND_MAXIMA if arguments.get("wants_maxima") else ATTENTION
    found = op.dispatch(arguments | {"wants_lse": True})
    return found | {"lse_residual": torch.empty_like(found["lse"])} | _seed_copy(arguments)


def _backward(arguments: Arguments, group: Any, layout: Any, exchange: str) -> Results:
    work = Backward(arguments, layout, group.rank(), group.size())
    return work.results(*EXCHANGES[exchange](work, arguments["k"], arguments["v"], group))


class _NoDerivative:
    def __init__(self, results: Sequence[str]) -> None:
        self.results = results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return {}

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        raise NotImplementedError(
            "warpmax.distributed.attention has a second derivative only with exchange='all_to_all'"
        )

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        raise NotImplementedError(NO_FORWARD_MODE)


class _Gradients(_NoDerivative):
    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments | results

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        if "alibi_slopes" in wanted:
            raise NotImplementedError(
                "alibi_slopes gets a gradient only with exchange='all_to_all'; detach it"
            )
        grad_out = grads["out"] if "out" in grads else torch.zeros_like(kept["out"])
        found = DISTRIBUTED_BACKWARD.dispatch(
            kept | {"grad_out": grad_out, "grad_lse": grads.get("lse")}
        )
        gradients = {name: found[f"grad_{name}"] for name in "qkv"}
        if "sink" in wanted:
            gradients["sink"] = sum_per_head(found["sink_rows"])
        return gradients


DISTRIBUTED_ATTENTION = _define(
    ATTENTION,
    {"wants_maxima": "bool?"},
    ["out", "lse", "lse_residual", "seed", "row_maxima"],
    _forward,
    _forward_shapes,
)
DISTRIBUTED_BACKWARD = _define(
    BACKWARD, {}, ["grad_q", "grad_k", "grad_v", "sink_rows"], _backward, BACKWARD.dispatch
)
autograd.register(DISTRIBUTED_ATTENTION, _Gradients(("out", "lse")))
autograd.register(DISTRIBUTED_BACKWARD, _NoDerivative(DISTRIBUTED_BACKWARD.results))
