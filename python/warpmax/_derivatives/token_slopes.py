"""The derivatives of the sums behind the losses in PyTorch's ops, so that every order follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _reference
from .._arguments import working_type
from .._ops.op import Results
from .._ops.options import Arguments
from .._ops.token_sums import SUMS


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

    def slopes(self, names: Sequence[str]) -> Results:
        """The derivatives of the named sums by the logits, themselves differentiable."""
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
