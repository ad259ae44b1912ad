"""The sums behind the losses, and their derivatives."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _reference
from .._arguments import working_type
from .._ops.op import Results
from .._ops.options import Arguments
from .._ops.softmax import SOFTMAX
from .._ops.token_sums import SUMS

_LOGITS_AT_ONCE = 2**24  # bounds the temporaries of the first-order passes
_Index = tuple[int | slice, ...]


class Rows:
    """A call's tokens. Each number of a token keeps a last dimension of 1."""

    def __init__(self, call: Arguments) -> None:
        self.call, self.logits = call, call["logits"]
        self.work = working_type(self.logits)
        self.options: Arguments = {
            name: call[name] for name in ("scale", "softcap") if name in call
        }
        self.target = call["target"].long().unsqueeze(-1)
        self.ignored = self.target == call["ignore_index"]
        key = self.target - call["first_class"]
        self.key = key.clamp(0, self.logits.shape[-1] - 1)
        self.has_target = (key == self.key) & ~self.ignored

    def number(self, name: str) -> Tensor:
        if name not in self.call:
            return torch.zeros_like(self.target, dtype=self.work)
        return self.call[name].unsqueeze(-1).masked_fill(self.ignored, 0)

    def scores(self, logits: Tensor) -> Tensor:
        return _reference.scores(logits.to(self.work), **self.options)

    def softmax(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """With the maximum and the inverse of the sum, which a sink makes the op give."""
        heads = (1, 1, 1, *self.logits.shape)[-3]
        no_sink = self.logits.new_full((heads,), -torch.inf, dtype=self.work)
        found = SOFTMAX(
            {"x": self.logits, "hide": self.ignored, "sink": no_sink, "dtype": dtype} | self.options
        )
        return found["y"], *found["stats"].split(1, -1)

    def sums(self) -> Results:
        _, top, inverse_sum = self.softmax(self.logits.dtype)
        target_score = self.scores(self.logits.gather(-1, self.key)).where(self.has_target, 0)
        weight_sum = inverse_sum.reciprocal().where(inverse_sum != 0, 0)
        if "classes" in self.call:  # to raise, the host would have to wait for the GPU
            is_class = (self.target >= 0) & (self.target < self.call["classes"])
            weight_sum = weight_sum.where(is_class, torch.nan)
        sums = {"max": top, "weight_sum": weight_sum, "target_score": target_score}
        if self.call["with_score_sum"] or self.call["with_moment"]:
            u = self.scores(self.logits) - top
        if self.call["with_score_sum"]:
            sums["score_sum"] = (u * self.call.get("class_weight", 1)).sum(-1, keepdim=True)
        if self.call["with_moment"]:
            sums["moment"] = (u.exp() * u.where(u != -torch.inf, 0)).sum(-1, keepdim=True)
        return {name: t.masked_fill(self.ignored, 0).squeeze(-1) for name, t in sums.items()}

    def slopes(self, names: Sequence[str]) -> Results:
        """The derivatives of those sums by the logits, themselves differentiable."""
        shows = (self.logits != -torch.inf) & ~self.ignored
        u = (self.scores(self.logits.where(shows, 0)) - self.number("max")).where(shows, -torch.inf)
        weight = u.exp()
        keys = torch.arange(self.logits.shape[-1], device=u.device)
        by_score = {
            "weight_sum": lambda: weight,
            "target_score": lambda: (keys == self.key) & self.has_target,
            "score_sum": lambda: self.call.get("class_weight", 1),
            "moment": lambda: weight * (1 + u.where(weight != 0, 0)),
        }
        by_logit = shows.to(self.work) * _reference.score_derivative(
            self.logits, shows, self.options
        )
        return {name: by_score[name]() * by_logit for name in names}

    def gradient(self) -> Tensor:
        names = [name for name in SUMS.results[1:] if name in self.call]
        terms = [slope * self.number(name) for name, slope in self.slopes(names).items()]
        return sum(terms[1:], terms[0]).where(self.logits != -torch.inf, 0)

    def first_gradient(self) -> Tensor:
        """The same, in fewer passes for the plain loss, and with no derivative of its own."""
        if {"softcap", "score_sum", "moment"} & self.call.keys():
            return self.gradient()
        probs, _, inverse_sum = self.softmax(self.work)
        by_probs = (self.number("weight_sum") / inverse_sum).where(inverse_sum > 0, 0)
        shows_target = self.has_target & (self.logits.gather(-1, self.key) != -torch.inf)
        by_target = self.number("target_score").where(shows_target, 0)
        scale = self.call["scale"]
        return probs.mul_(by_probs * scale).scatter_add_(-1, self.key, by_target * scale)


def _runs(shape: Sequence[int]) -> Iterator[_Index]:
    """Indices that divide logits of any layout into runs of whole rows."""
    if len(shape) == 1 or math.prod(shape) <= _LOGITS_AT_ONCE:
        yield ()
    elif step := _LOGITS_AT_ONCE // math.prod(shape[1:]):
        yield from ((slice(first, first + step),) for first in range(0, shape[0], step))
    else:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _runs(shape[1:]))


def _in_runs(call: Arguments) -> Iterator[tuple[_Index, Rows]]:
    by_token = call.keys() & {"logits", "target", *SUMS.results}
    for run in _runs(call["logits"].shape):
        yield run, Rows(call | {name: call[name][run] for name in by_token})


def forward(call: Arguments) -> Results:
    sums: Results = {}
    for run, rows in _in_runs(call):
        for name, part in rows.sums().items():
            if name not in sums:
                sums[name] = part.new_empty(call["target"].shape)
            sums[name][run] = part
    return sums


def _write_gradient(call: Arguments, grad: Tensor) -> Tensor:
    for run, rows in _in_runs(call):
        grad[run] = rows.first_gradient()
    return grad


def backward(call: Arguments) -> Results:
    return {"grad_logits": _write_gradient(call, call["logits"].new_empty(call["logits"].shape))}


def backward_in_place(call: Arguments) -> Results:
    torch.autograd.graph.increment_version(_write_gradient(call, call["logits"]))
    return {}
