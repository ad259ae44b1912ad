"""Holds the last rows of the first and the last head against float64."""

import torch
from torch import Tensor

from benchmarks.attention.cells import Inputs
from warpmax import _reference

CHECKED_QUERIES = 64


class _Corner:
    def __init__(self, inputs: Inputs, end: int) -> None:
        first_key = 0 if inputs.offsets is None else int(inputs.offsets[-2])
        rows = slice(-min(CHECKED_QUERIES, inputs.k.shape[1] - first_key), None)
        self.queries, self.keys = (end, rows, end), (end, slice(first_key, None), end)
        parts = inputs.q[self.queries], inputs.k[self.keys], inputs.v[self.keys]
        self.qkv = [part.detach().double().requires_grad_() for part in parts]
        scores = (len(inputs.q), inputs.q.shape[2], inputs.q.shape[1], inputs.k.shape[1])
        hide, bias = (
            t if t is None else t.expand(scores)[end, end, rows] for t in (inputs.hide, inputs.bias)
        )
        q, k, v = (t[None, :, None] for t in self.qkv)
        self.out = _reference.attention(q, k, v, causal=inputs.causal, hide=hide, bias=bias)[0][
            0, :, 0
        ]


def _check(name: str, got: Tensor, want: Tensor, dropout_p: float) -> None:
    error = (got - want).norm() / want.norm()
    if dropout_p:  # the mask is unknown, but the noise that it adds is not
        noise = (dropout_p / (1 - dropout_p)) ** 0.5
        assert abs(error / noise - 1) < 0.25, f"{name}'s dropout is wrong"
    else:
        assert error < max(torch.finfo(got.dtype).eps, 1e-5), f"{name} is wrong"


def check_output(name: str, inputs: Inputs, out: Tensor) -> None:
    for corner in (_Corner(inputs, 0), _Corner(inputs, -1)):
        _check(name, out[corner.queries], corner.out, inputs.dropout_p)


def check_gradients(name: str, inputs: Inputs, out: Tensor) -> None:
    """Only the corners get a gradient, so that those of k and v can be checked too."""
    corners = _Corner(inputs, 0), _Corner(inputs, -1)
    grad = torch.zeros_like(out)
    for corner in corners:
        grad[corner.queries].normal_()
    found = torch.autograd.grad(out, inputs.leaves(), grad, retain_graph=True)
    for corner in corners:
        wanted = torch.autograd.grad(corner.out, corner.qkv, grad[corner.queries].double())
        for got, part, want in zip(
            found, (corner.queries, corner.keys, corner.keys), wanted, strict=False
        ):
            _check(name, got[part], want, inputs.dropout_p)
