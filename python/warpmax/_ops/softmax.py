"""Softmax's ops, with their vmap rules."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._axes import PER_SCORE
from . import vmap
from .op import Op, Results
from .options import LAYOUTS, Arguments

SOFTMAX = Op("softmax")
IN_PLACE = Op("softmax_")
BACKWARD = Op("softmax_backward")
BACKWARD_INTO = Op("softmax_backward_into")
LOG_SOFTMAX = Op("log_softmax")
LOG_BACKWARD = Op("log_softmax_backward")


def gradient_from_y(grad: Tensor, y: Tensor, **options: Any) -> Tensor:
    return BACKWARD({"grad": grad, "saved": y, "wants_x": True, **options})["grad_x"]


# A sample is padded to this rank, so that the mapped dimension is never taken for heads or a batch.
_MIN_RANK = 4
_PER_ROW = ("stats", "sink_rows")


def _mapped(op: Op, scores: str, samples: int, arguments: Arguments, dims: vmap.Dims) -> Results:
    """The mapped dimension becomes one more leading dimension of the scores."""
    # Dropout numbers each sample from zero, and an option per head has no axis for samples.
    if "seed" in arguments or any(LAYOUTS.get(name, PER_SCORE) != PER_SCORE for name in dims):
        return vmap.by_loop(op, samples, arguments, dims)
    written = {IN_PLACE: "x", BACKWARD_INTO: "out"}.get(op)
    if written is not None and written not in dims:
        raise ValueError(f"{written} is written in place, so vmap must map it if it maps any input")
    rank = arguments[scores].dim() - (scores in dims)

    def padded(sample: Sequence[int]) -> tuple[int, ...]:
        return (samples, *[1] * (max(rank, _MIN_RANK) - len(sample)), *sample)

    def with_samples(name: str, tensor: Tensor) -> Tensor:
        if name in LAYOUTS:
            if LAYOUTS[name] == PER_SCORE and tensor.dim() - (name in dims) > rank:
                raise ValueError(
                    f"{name} has more dimensions than the scores, which it must broadcast to"
                )
            if name not in dims:
                return tensor
        tensor = vmap.samples_first(arguments, name, dims, samples)
        return tensor.view(padded(tensor.shape[1:]))

    joined: Arguments = {
        n: with_samples(n, t) for n, t in arguments.items() if isinstance(t, Tensor)
    }
    ranks = dict.fromkeys(_PER_ROW, max(rank, 1))
    if "bias_shape" in arguments:
        joined["bias_shape"] = padded(arguments["bias_shape"])
        ranks["grad_bias"] = len(arguments["bias_shape"])
    return {
        name: result.view(samples, *result.shape[result.dim() - ranks.get(name, rank) :])
        for name, result in op.dispatch(arguments | joined).items()
    }


_SCORES = {SOFTMAX: "x", IN_PLACE: "x", BACKWARD: "saved", BACKWARD_INTO: "y", LOG_SOFTMAX: "x"}
for _op, _scores in _SCORES.items():
    vmap.register(_op, functools.partial(_mapped, _op, _scores))
