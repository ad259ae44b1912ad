"""The passes and their exchange as a pair of ops, which autograd and the compiler take whole.

Their arguments are those of attention's ops, after the group's name, the layout and the exchange.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import _resolve_process_group

from .._ops import autograd
from .._ops.attention import ATTENTION, BACKWARD, NoSecondDerivative
from .._ops.op import Op, Results, Signature
from .._ops.options import Arguments
from ._exchanges import EXCHANGES
from ._passes import Backward, Forward

_SPLIT = ("group", "layout", "exchange")
_library = torch.library.Library("warpmax", "FRAGMENT")


def _define(
    local: Op,
    results: list[str],
    run: Callable[[Arguments, Any, Any, str], Results],
    shapes: Callable[[Arguments], Results],
) -> Signature:
    name = f"distributed_{local.name}"
    local_schema = str(local.overload._schema).partition("(")[2].partition(") ->")[0]
    inputs = ", ".join([*(f"str {argument}" for argument in _SPLIT), local_schema])
    _library.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * len(results))})")

    def kernel(group: Any, layout: str, exchange: str, *values: Any) -> tuple[Any, ...]:
        members = _resolve_process_group(group)
        with torch.no_grad():
            found = run(local.named(values), members, layout, exchange)
        return tuple(found.get(result) for result in results)

    def fake(*values: Any) -> tuple[Any, ...]:
        found = shapes(local.named(values[len(_SPLIT) :]))
        return tuple(found.get(result) for result in results)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpmax::{name}", fake, lib=_library)
    return Signature(name, dict.fromkeys(_SPLIT) | local.defaults, results)


def _seed_copy(arguments: Arguments) -> Results:
    """A seed may be drawn again for the backward pass. Only a result is sure to be the one used."""
    return {"seed": arguments["seed"].clone()} if "seed" in arguments else {}


def _forward(arguments: Arguments, group: Any, layout: Any, exchange: str) -> Results:
    work = Forward(arguments, layout, group.rank(), group.size())
    EXCHANGES[exchange](work, arguments["k"], arguments["v"], group)
    return work.results() | _seed_copy(arguments)


def _forward_shapes(arguments: Arguments) -> Results:
    found = ATTENTION.dispatch(arguments | {"wants_lse": True})
    return found | {"lse_residual": torch.empty_like(found["lse"])} | _seed_copy(arguments)


def _backward(arguments: Arguments, group: Any, layout: Any, exchange: str) -> Results:
    work = Backward(arguments, layout, group.rank(), group.size())
    return work.results(*EXCHANGES[exchange](work, arguments["k"], arguments["v"], group))


class _Derivative:
    results = ("out", "lse")

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments | results

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        grad_out = grads["out"] if "out" in grads else torch.zeros_like(kept["out"])
        found = DISTRIBUTED_BACKWARD.dispatch(
            kept | {"grad_out": grad_out, "grad_lse": grads.get("lse")}
        )
        gradients = {name: found[f"grad_{name}"] for name in "qkv"}
        if "sink" in wanted:
            gradients["sink"] = found["sink_rows"].movedim(-2, 0).flatten(1).sum(1)
        return gradients


DISTRIBUTED_ATTENTION = _define(
    ATTENTION, ["out", "lse", "lse_residual", "seed"], _forward, _forward_shapes
)
DISTRIBUTED_BACKWARD = _define(
    BACKWARD, ["grad_q", "grad_k", "grad_v", "sink_rows"], _backward, BACKWARD.dispatch
)
autograd.register(DISTRIBUTED_ATTENTION, _Derivative())
autograd.register(DISTRIBUTED_BACKWARD, NoSecondDerivative(DISTRIBUTED_BACKWARD))
