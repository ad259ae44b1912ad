"""The derivatives of `log_softmax`. They follow from y, and from x too with a softcap."""

import torch
from torch import Tensor

from .._arguments import working_type
from .._ops.op import Results
from .._ops.options import Arguments
from .._ops.softmax import LOG_BACKWARD, LOG_SOFTMAX
from .._reference import score_derivative
from . import autograd

_FIRST = LOG_SOFTMAX.native.derivative


def _score_gradient(y: Tensor, grad: Tensor) -> Tensor:
    shows, work = y != -torch.inf, working_type(y)
    grad = grad.to(work).where(shows, 0)
    return (grad - y.to(work).exp() * grad.sum(-1, keepdim=True)).where(shows, 0)


def _tangent(y: Tensor, step: Tensor) -> Tensor:
    """Of y, for a step of the scores."""
    shows, work = y != -torch.inf, working_type(y)
    step = step.to(work).where(shows, 0)
    return (step - (y.to(work).exp() * step).sum(-1, keepdim=True)).where(shows, 0)


def _by_x(kept: Arguments) -> Tensor | float:
    x = kept["x" if "x" in kept else "y"]  # without a softcap its values do not matter
    return score_derivative(x, kept["y"] != -torch.inf, kept)


class _OfLogSoftmax:
    results = LOG_SOFTMAX.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        kept = _FIRST.keep(arguments, results)
        if "softcap" in arguments:
            kept |= {"x": arguments["x"], "softcap": arguments["softcap"]}
        if "bias" in arguments:
            kept["bias_shape"] = arguments["bias"].shape
        return kept

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        if not grads:
            return {}
        if wanted == ["x"] and "softcap" not in kept and not autograd.is_differentiated():
            return _FIRST.gradients(kept, grads, wanted)
        of_scores = _score_gradient(kept["y"], grads["y"])
        found = {"x": of_scores * _by_x(kept)} if "x" in wanted else {}
        if "bias" in wanted:
            found["bias"] = of_scores.sum_to_size(kept["bias_shape"])
        return found

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        y = results["y"]
        step = torch.zeros_like(y, dtype=working_type(y)) + tangents.get("bias", 0)
        if "x" in tangents:
            step = step + tangents["x"].to(step.dtype) * _by_x(self.keep(arguments, results))
        return {"y": _tangent(y, step)}


def _backward(call: Arguments) -> Results:
    grad_x = _score_gradient(call["y"], call["grad"]) * call["scale"]
    return {"grad_x": grad_x.to(call.get("x_dtype", call["y"].dtype))}


autograd.register(LOG_SOFTMAX, _OfLogSoftmax())
autograd.register_twin(LOG_BACKWARD, _backward)
