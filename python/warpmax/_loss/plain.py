"""The loss with no option but a scale and a softcap, which an eager call takes as one op."""

from typing import Any

import torch
from torch import Tensor

from .._derivatives import autograd
from .._derivatives.token_slopes import Rows
from .._ops.op import Op, Results
from .._ops.options import Arguments
from .tokens import Tokens

_LOSS = Op("plain_loss")
_BACKWARD = Op("plain_loss_backward")
_FIRST = _LOSS.native.derivative


def is_plain(call: Arguments) -> bool:
    """The compiler fuses the composed loss's small ops, and the transforms need them."""
    if "weight" in call or "group" in call or call["overwrites"]:
        return False
    if torch.compiler.is_compiling() or autograd.is_transformed() or torch._C._is_tracing():
        return False
    return call["label_smoothing"] == 0 and call["z_loss"] == 0


def plain_loss(call: Arguments, reduction: str) -> Tensor:
    call["per_token"], call["mean"] = reduction == "none", reduction == "mean"
    return _LOSS(call)["loss"]


def _backward(call: Arguments) -> Results:
    """weight_sum depends on the logits, so it is found again."""
    whole_vocabulary = {"rank": 0, "ranks": 1, "first_class": 0}
    call = call | whole_vocabulary | {"label_smoothing": 0, "overwrites": False}
    weight_sum = Tokens(call).weight_sum
    grad: Any = call["grad"] / call["divisor"].clamp_min(1) if "divisor" in call else call["grad"]
    grads = {"weight_sum": grad / weight_sum, "target_score": -grad.expand_as(weight_sum)}
    return {"grad_logits": Rows(call | grads).gradient().to(call["logits"].dtype)}


class _OfPlainLoss:
    """For a graph that a dispatch mode has recorded."""

    results = _FIRST.results
    keep = _FIRST.keep
    gradients = _FIRST.gradients

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        raise NotImplementedError(
            "a recorded cross_entropy has no forward mode; call the function itself"
        )


autograd.register(_LOSS, _OfPlainLoss())
autograd.register_twin(_BACKWARD, _backward)
