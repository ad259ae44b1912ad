"""`log_softmax` and its derivatives. A position is hidden where y is -inf."""

import torch
from torch import Tensor

from .. import _reference
from .._arguments import working_type
from .._ops.op import Results
from .._ops.options import OPTIONS, Arguments


def forward(call: Arguments) -> Results:
    x = call["x"]
    options = {name: value for name, value in call.items() if name in OPTIONS}
    scores = _reference.scores(x.to(working_type(x)), **options)
    y = torch._log_softmax(scores, -1, False).masked_fill_(scores == -torch.inf, -torch.inf)
    return {"y": y.to(call.get("dtype", x.dtype)).contiguous()}


def backward(call: Arguments) -> Results:
    grad_x = score_gradient(call["y"], call["grad"]) * call["scale"]
    return {"grad_x": grad_x.to(call["x_dtype"]).contiguous()}


def score_gradient(y: Tensor, grad: Tensor) -> Tensor:
    shows, work = y != -torch.inf, working_type(y)
    grad = grad.to(work).where(shows, 0)
    return (grad - y.to(work).exp() * grad.sum(-1, keepdim=True)).where(shows, 0)


def tangent(y: Tensor, step: Tensor) -> Tensor:
    """Of y, for a step of the scores."""
    shows, work = y != -torch.inf, working_type(y)
    step = step.to(work).where(shows, 0)
    return (step - (y.to(work).exp() * step).sum(-1, keepdim=True)).where(shows, 0)
