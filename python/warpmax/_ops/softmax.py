"""Softmax's ops, with their second derivative and their vmap rules."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._axes import PER_SCORE
from . import autograd, vmap
from .op import Op, Results
from .options import LAYOUTS, Arguments

SOFTMAX = Op("softmax")
IN_PLACE = Op("softmax_")
BACKWARD = Op("softmax_backward")
BACKWARD_INTO = Op("softmax_backward_into")


def gradient_from_y(grad: Tensor, y: Tensor, **options: Any) -> Tensor:
    return BACKWARD({"grad": grad, "saved": y, "wants_x": True, **options})["grad_x"]


def _transform_derivatives(x: Tensor, options: Arguments) -> tuple[Tensor, Tensor] | None:
    """The first and the second derivative of `transform_score` at the scaled `x`, if there is one.

    Each transform, in the order in which they apply, takes the last one's score and chains both.
    """
    if "softcap" not in options:
        return None
    unit = torch.tanh(x * (options["scale"] / options["softcap"]))
    first = 1 - unit * unit
    return first, first * unit * (-2 / options["softcap"])


class _SecondDerivative:
    """In differentiable PyTorch ops and ours, so that every higher order follows.

    With probabilities p, and y after dropout, every first derivative is linear in the scores'
    gradient `y * grad - p * dot`, where `dot = sum(y * grad)`. `weight` multiplies that.
    """

    results = BACKWARD.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        saved, scale = kept["saved"], kept["scale"]
        work = torch.promote_types(saved.dtype, torch.float32)
        options = {name: value for name, value in kept.items() if name in SOFTMAX.defaults}
        undropped = options | {"seed": None, "dropout_p": 0.0}
        if "stats" in kept:
            with_dropout = SOFTMAX({"x": saved, "dtype": work, **options})
            y = with_dropout["y"]
            without = (
                SOFTMAX({"x": saved, "dtype": work, **undropped})
                if kept["dropout_p"]
                else with_dropout
            )
            p = without["y"]
        else:
            y = p = saved.to(work)
        shows = p != 0
        grad = kept["grad"].to(work).where(shows, 0)

        weight, curved = torch.zeros_like(p), None
        if "grad_x" in grads:
            weight = grads["grad_x"].to(work).where(shows, 0) * scale
            if derivatives := _transform_derivatives(saved.to(work).where(shows, 0), kept):
                weight, curved = weight * derivatives[0], weight * derivatives[1] * scale
        weight = weight + grads.get("grad_bias", 0) - grads.get("sink_rows", 0)

        dot = (y * grad).sum(-1, keepdim=True)
        centred = (weight - (weight * p).sum(-1, keepdim=True)).where(shows, 0)
        by_grad, by_y, by_p = y * centred, grad * centred, (-weight * dot).where(shows, 0)
        if "stats" not in kept:
            return {"grad": by_grad, "saved": by_y + by_p}

        names = ["x", *(name for name in ("bias", "sink") if name in kept)]
        first = SOFTMAX.native.derivative
        through_y, through_p = (
            first.gradients(first.keep({"x": saved, **given}, results), {"y": by}, names)
            for given, results, by in ((options, with_dropout, by_y), (undropped, without, by_p))
        )
        found = {name: through_y[name] + through_p[name] for name in names}
        if curved is not None:
            found["x"] = found["x"] + (curved * (y * grad - p * dot)).where(shows, 0)
        return {"grad": by_grad, "saved": found.pop("x"), **found}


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
        if name in dims:
            tensor = tensor.movedim(dims[name], 0)
        else:
            tensor = tensor.expand(samples, *tensor.shape)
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


autograd.register(SOFTMAX, SOFTMAX.native.derivative)
autograd.register(BACKWARD, _SecondDerivative())
for _op, _scores in ((SOFTMAX, "x"), (IN_PLACE, "x"), (BACKWARD, "saved"), (BACKWARD_INTO, "y")):
    vmap.register(_op, functools.partial(_mapped, _op, _scores))
