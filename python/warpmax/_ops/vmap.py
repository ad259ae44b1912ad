"""What the ops' `torch.vmap` rules share. A rule gives its results with the samples first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .op import Results, Signature
from .options import Arguments

Dims = dict[str, int]  # of the arguments that are mapped
Rule = Callable[[int, Arguments, Dims], Results]


def register(op: Signature, rule: Rule) -> None:
    def kernel(info: Any, dims: Any, *values: Any) -> Any:
        mapped = {name: dim for name, dim in op.named(dims).items() if isinstance(dim, int)}
        found = rule(info.batch_size, op.named(values), mapped)
        if not op.results:
            return None, None
        results = tuple(found.get(name) for name in op.results)
        if len(results) == 1:
            return results[0], 0
        return results, tuple(None if result is None else 0 for result in results)

    torch.library.register_vmap(op.overload, kernel)


def samples_first(arguments: Arguments, name: str, dims: Dims, samples: int) -> Tensor:
    tensor = arguments[name]
    return tensor.movedim(dims[name], 0) if name in dims else tensor.expand(samples, *tensor.shape)


def by_loop(op: Signature, samples: int, arguments: Arguments, dims: Dims) -> Results:
    if samples == 0:
        raise ValueError(f"vmap got no samples; with these options {op.name} takes at least one")
    found = [
        op.dispatch(
            arguments | {name: arguments[name].select(dim, i) for name, dim in dims.items()}
        )
        for i in range(samples)
    ]
    return {name: torch.stack([results[name] for results in found]) for name in found[0]}
