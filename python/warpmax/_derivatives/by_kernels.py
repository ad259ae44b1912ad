"""Attention's derivatives that have kernels. The arguments are those of `attention_op.py`."""

from collections.abc import Sequence

import torch

from .._ops.attention import AND_TANGENTS, ATTENTION, BACKWARD
from .._ops.options import Arguments
from .names import GRADS, INPUT_OF_GRADIENT, TANGENTS, Tensors, among, with_prefix

RESULTS = ("out", "lse")
_LARGEST_HEAD_SIZE = 128
_TOKENS = ("q", "k", "v")


def _takes_tokens(q: torch.Tensor, v: torch.Tensor) -> bool:
    sizes_fit = all(t.dim() > 0 and t.shape[-1] <= _LARGEST_HEAD_SIZE for t in (q, v))
    return q.is_cuda and q.element_size() == 2 and sizes_fit


def serve(
    point: Arguments, grads: Tensors, directions: Sequence[Tensors], wanted: Sequence[str]
) -> bool:
    """Whether they give all that is wanted."""
    q = point["q"]
    if not _takes_tokens(q, point["v"]) or len(directions) > 1 or 0 in q.shape:
        return False
    if directions and grads and "softcap" in point:
        return False
    types = dict.fromkeys(("out", *_TOKENS), q.dtype) | {"lse": torch.float32}
    given = [item for tensors in (grads, *directions) for item in tensors.items()]
    found = {*(RESULTS if directions else ()), *((*_TOKENS, "sink") if grads else ())}
    return found >= {*wanted} and all(t.dtype == types.get(name) for name, t in given)


def find(point: Arguments, grads: Tensors, directions: Sequence[Tensors]) -> Tensors:
    call = point | {"wants_probs": False, "batch_invariant": False, "out_order": None}
    if "sink" in point:
        call["sink"] = point["sink"].select(-1, 0).reshape(-1, point["q"].shape[-2])[0]
    if grads and "out" not in grads:
        q, v = point["q"], point["v"]
        grads = grads | {"out": q.new_zeros(v.shape[-1]).expand(*q.shape[:-1], -1)}
    call |= with_prefix(GRADS, grads)
    if directions:
        found = AND_TANGENTS.dispatch(call | with_prefix(TANGENTS, directions[0]))
    else:
        forward = ATTENTION.dispatch(call | {"wants_lse": True})
        found = BACKWARD.dispatch(call | forward | {"wants_bias": False})
    gradients = {of: found[name] for name, of in INPUT_OF_GRADIENT.items() if name in found}
    return among(found, RESULTS, TANGENTS) | gradients
