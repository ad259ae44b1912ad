"""Holds the last rows of the first and the last head against float64."""

import math

import torch
from torch import Tensor

from benchmarks.attention.cells import Inputs
from warpmax import _reference
from warpmax._compact_masks import in_hidden_blocks

CHECKED_QUERIES = 64

Index = tuple[int | slice, ...]


class _Corner:
    """`parts` says where each of `leaves` lies in the inputs' leaf."""

    def __init__(self, inputs: Inputs, batch: int, head: int) -> None:
        first_key = 0 if inputs.offsets is None else int(inputs.offsets[-2])
        rows = slice(-min(CHECKED_QUERIES, inputs.k.shape[1] - first_key), None)
        key_head = head * inputs.k.shape[2] // inputs.q.shape[2]
        self.queries, keys = (batch, rows, head), (batch, slice(first_key, None), key_head)
        self.parts: list[Index] = [self.queries, keys, keys]
        if inputs.learned_bias is not None:
            self.parts.append((0, head, rows))
        self.leaves = [
            leaf.detach()[part].double().requires_grad_()
            for leaf, part in zip(inputs.leaves(), self.parts, strict=False)
        ]
        scores = (len(inputs.q), inputs.q.shape[2], inputs.q.shape[1], inputs.k.shape[1])
        hide, bias = (
            t if t is None else t.expand(scores)[batch, head, rows]
            for t in (inputs.hide, inputs.bias)
        )
        ranges = inputs.ranges
        if ranges is not None:
            ranges = ranges.expand(*scores[:3], -1, -1)[batch, head, rows]
        if inputs.hide_blocks is not None and inputs.block_size is not None:
            tokens = range(scores[2])[rows], range(scores[3])
            hide = in_hidden_blocks(inputs.hide_blocks, inputs.block_size, *tokens)
        slope, sink = (
            t if t is None else t.detach()[head, None].double()
            for t in (inputs.alibi_slopes, inputs.sink)
        )
        self.out = _reference.attention(
            *(t[None, :, None] for t in self.leaves[:3]),
            causal=inputs.causal,
            hide=hide,
            ranges=ranges,
            bias=bias if inputs.learned_bias is None else self.leaves[3],
            window=inputs.window,
            softcap=inputs.softcap,
            alibi_slopes=slope,
            sink=sink,
        )[0][0, :, 0]


def _corners(inputs: Inputs) -> list[_Corner]:
    ends = {(0, 0), (len(inputs.q) - 1, inputs.q.shape[2] - 1)}
    return [_Corner(inputs, *end) for end in sorted(ends)]


def _noise_is_steady(inputs: Inputs) -> bool:
    """Dropout's is not where few rows are checked, or where they may see few keys."""
    plain_mask = inputs.hide is None or inputs.hide.shape[2] == 1
    return plain_mask and inputs.q.shape[1] >= CHECKED_QUERIES and inputs.k.shape[1] >= 256


def _check(name: str, inputs: Inputs, got: Tensor, want: Tensor, floor: Tensor | None) -> None:
    """A `floor` under the norm of `want` makes the check one that suits any shape: a corner of a
    few numbers may cancel to nothing, and its errors do not average out."""
    slack = 1 if floor is None else 2
    norm = want.norm() if floor is None else want.norm().maximum(floor)
    error = ((got - want).norm() / norm).item()
    if not inputs.dropout_p:
        bound = slack * max(torch.finfo(inputs.q.dtype).eps, 1e-5)
        assert error < bound, f"{name} is wrong, by {error:.1e}"
    elif floor is not None and not _noise_is_steady(inputs):
        assert math.isfinite(error), f"{name} is not finite"
    else:  # the mask is unknown, but the noise that it adds is not
        noise = (inputs.dropout_p / (1 - inputs.dropout_p)) ** 0.5
        assert abs(error / noise - 1) < 0.25 * slack, f"{name}'s dropout is wrong"


def check_output(name: str, inputs: Inputs, out: Tensor, any_shape: bool = False) -> None:
    for corner in _corners(inputs):
        floor = corner.out.new_zeros(()) if any_shape else None
        _check(name, inputs, out[corner.queries], corner.out, floor)


def check_gradients(name: str, inputs: Inputs, out: Tensor, any_shape: bool = False) -> None:
    """Only the corners get a gradient, so that those of k, v and the bias can be checked too."""
    corners = _corners(inputs)
    grad = torch.zeros_like(out)
    for corner in corners:
        # Large, or in fp16 the gradients of many keys would be subnormal.
        grad[corner.queries].normal_(std=16)
    found = torch.autograd.grad(out, inputs.leaves(), grad, retain_graph=True)
    shares = [torch.autograd.grad(c.out, c.leaves, grad[c.queries].double()) for c in corners]
    for corner, own in zip(corners, shares, strict=True):
        floor = own[2].norm() if any_shape else None  # v's gradient does not cancel
        for leaf, (part, got) in enumerate(zip(corner.parts, found, strict=False)):
            # The corners may share a key head, or the bias.
            terms = [s[leaf] for c, s in zip(corners, shares, strict=True) if c.parts[leaf] == part]
            what = f"{name}'s gradient of {('q', 'k', 'v', 'the bias')[leaf]}"
            _check(what, inputs, got[part], torch.stack(terms).sum(0), floor)
