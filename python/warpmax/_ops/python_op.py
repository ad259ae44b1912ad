"""Ops whose kernels are Python, so that autograd and the compiler take them whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo  # which does not import Dynamo until it is called

from .op import Op, Results, Signature
from .options import Arguments

_library = torch.library.Library("warpmax", "FRAGMENT")


def define(
    name: str,
    own: dict[str, str],
    base: Op,
    results: Sequence[str],
    run: Callable[[Arguments], Results],
    shapes: Callable[[Arguments], Results],
) -> Signature:
    """It takes `own`, which gives each argument's type, and then all that `base` takes."""
    of_base = str(base.overload._schema).partition("(")[2].partition(") ->")[0]
    inputs = ", ".join([*(f"{kind} {argument}" for argument, kind in own.items()), of_base])
    _library.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * len(results))})")
    op = Signature(name, dict.fromkeys(own) | base.defaults, results)

    def by_position(function: Callable[[Arguments], Results]) -> Callable[..., Any]:
        return lambda *values: tuple(map(function(op.named(values)).get, results))

    _library.impl(name, _disable_dynamo(by_position(run)), "CompositeExplicitAutograd")
    torch.library.register_fake(op.overload, by_position(shapes), lib=_library)
    return op
