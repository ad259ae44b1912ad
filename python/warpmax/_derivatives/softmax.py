"""Softmax's derivatives, in differentiable PyTorch ops and ours, so that every order follows.

With probabilities p, and y after dropout, every gradient is linear in the scores' gradient
`y * grad - p * dot`, where `dot = sum(y * grad)`. A step of the scores moves p by
`p * centred(step)`, and y by `y * centred(step)`.
"""

import torch
from torch import Tensor

from .._arguments import Align, working_type
from .._ops.op import Results
from .._ops.options import Arguments
from .._ops.softmax import BACKWARD, SOFTMAX
from .._reference import per_head_shape, transform_derivatives
from .._window import key_offsets
from . import autograd

_FIRST = SOFTMAX.native.derivative


def _distances(kept: Arguments) -> Tensor:
    """Of each key from its query's diagonal: what ALiBi multiplies a slope by."""
    scores = kept["saved"]
    queries, keys = (1, 1, *scores.shape)[-2:]
    align: Align = "top_left" if kept.get("top_left") else "bottom_right"
    offsets = key_offsets(queries, keys, align, scores.device)
    return offsets.abs().reshape(scores.shape[-2:])


class _Rows:
    """The probabilities of a call in the working precision, from what its backward pass gets."""

    def __init__(self, kept: Arguments) -> None:
        self.kept, saved = kept, kept["saved"]
        self.work = working_type(saved)
        self.from_x = "stats" in kept
        if self.from_x:
            options = {name: value for name, value in kept.items() if name in SOFTMAX.defaults}
            options |= {"x": saved, "dtype": self.work}
            undropped = options | {"seed": None, "dropout_p": 0.0}
            self.call_of_y = self.call_of_p = options, SOFTMAX(options)
            if kept.get("dropout_p"):
                self.call_of_p = undropped, SOFTMAX(undropped)
            self.y, self.p = self.call_of_y[1]["y"], self.call_of_p[1]["y"]
        else:
            self.y = self.p = saved.to(self.work)
        self.shows = self.p != 0

        # The scores' first and second derivative by x.
        self.by_x, self.twice_by_x = kept["scale"], None
        if self.from_x and (found := transform_derivatives(self.shown(saved), kept)):
            self.by_x, self.twice_by_x = found[0] * self.by_x, found[1] * self.by_x**2

    def shown(self, tensor: Tensor) -> Tensor:
        """Hidden positions may hold anything."""
        return tensor.to(self.work).where(self.shows, 0)

    def step(self, tangents: Arguments, x: str) -> Tensor:
        """Of the scores, less that of the sink. `x` names the tangent of x."""

        def per_head(name: str) -> Tensor:
            return (
                tangents[name].to(self.work).reshape(per_head_shape(tangents[name].shape, self.p))
            )

        step = torch.zeros_like(self.p)
        if x in tangents:
            step = step + self.shown(tangents[x]) * self.by_x
        if "bias" in tangents:
            step = step + tangents["bias"]
        if "alibi_slopes" in tangents:
            step = step - per_head("alibi_slopes") * _distances(self.kept)
        if "sink" in tangents:
            step = step - per_head("sink")
        return self.shown(step)

    def centred(self, step: Tensor) -> Tensor:
        return self.shown(step - (step * self.p).sum(-1, keepdim=True))


class _OfSoftmax:
    results = _FIRST.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        kept = _FIRST.keep(arguments, results)
        if "alibi_slopes" in arguments:
            kept["slopes_shape"] = tuple(arguments["alibi_slopes"].shape)
        return kept

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        found = _FIRST.gradients(kept, grads, wanted)
        if "alibi_slopes" in wanted and grads:  # ALiBi is a bias of the slopes times the distances
            per_head = per_head_shape(kept["slopes_shape"], kept["saved"])
            as_bias = kept | {"bias_shape": (*per_head[:-2], *kept["saved"].shape[-2:])}
            terms = _FIRST.gradients(as_bias, grads, ["bias"])["bias"] * _distances(kept)
            found["alibi_slopes"] = -terms.sum_to_size(per_head).reshape(kept["slopes_shape"])
        return found

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        rows = _Rows(self.keep(arguments, results))
        return {"y": rows.y * rows.centred(rows.step(tangents, "x"))}


class _OfBackward:
    results = BACKWARD.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        rows = _Rows(kept)
        y, p, grad = rows.y, rows.p, rows.shown(kept["grad"])
        along_x = rows.shown(grads["grad_x"]) if "grad_x" in grads else torch.zeros_like(p)
        weight = along_x * rows.by_x + grads.get("grad_bias", 0) - grads.get("sink_rows", 0)
        weight = weight.reshape(p.shape)  # a single score has a row too

        dot = (y * grad).sum(-1, keepdim=True)
        centred = rows.centred(weight)
        by_grad, by_y, by_p = y * centred, grad * centred, rows.shown(-weight * dot)
        if not rows.from_x:
            return {"grad": by_grad, "saved": by_y + by_p}

        names = ["x", *(name for name in ("bias", "alibi_slopes", "sink") if name in wanted)]
        first = _OfSoftmax()
        through_y, through_p = (
            first.gradients(first.keep(*call), {"y": by}, names)
            for call, by in ((rows.call_of_y, by_y), (rows.call_of_p, by_p))
        )
        found = {name: through_y[name] + through_p[name] for name in names}
        if rows.twice_by_x is not None:
            found["x"] = found["x"] + rows.shown(along_x * rows.twice_by_x * (y * grad - p * dot))
        return {"grad": by_grad, "saved": found.pop("x"), **found}

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        rows = _Rows(arguments)
        y, p, grad = rows.y, rows.p, rows.shown(arguments["grad"])
        along_saved, along_grad = (
            rows.shown(tangents[name]) if name in tangents else 0 for name in ("saved", "grad")
        )
        along_y = along_p = along_saved
        if rows.from_x:
            centred = rows.centred(rows.step(tangents, "saved"))
            along_y, along_p = y * centred, p * centred

        dot, terms = (y * grad).sum(-1, keepdim=True), along_y * grad + y * along_grad
        of_scores = rows.shown(terms - along_p * dot - p * terms.sum(-1, keepdim=True))
        found = {"grad_x": of_scores * rows.by_x}
        if rows.twice_by_x is not None:
            found["grad_x"] = found["grad_x"] + rows.shown(
                along_saved * rows.twice_by_x * (y * grad - p * dot)
            )
        if "grad_bias" in results:
            found["grad_bias"] = of_scores.sum_to_size(results["grad_bias"].shape)
        if "sink_rows" in results:
            found["sink_rows"] = -of_scores.sum(-1).reshape(results["sink_rows"].shape)
        return found


autograd.register(SOFTMAX, _OfSoftmax())
autograd.register(BACKWARD, _OfBackward())
