"""The ops' sharding rules.

Each rank runs the ordinary call on its part, between `to_local` and `from_local`, which also carry
the gradients. DTensor's `register_sharding` would not do: it chooses placements only, and a part
also needs its own dropout seed, key heads and bias shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._axes import BATCH, HEADS, PER_SCORE, QUERIES, Layout
from .._seeds import seed_of_part
from .split import Axes, Split

Values = dict[str, Any]
Layouts = Mapping[str, Layout]


def call(op: Any, arguments: Values, layouts: Layouts) -> Values:
    """`layouts` are those of the score options."""
    whole = op.check(arguments)  # with whole shapes, so all ranks raise, or none does
    divide = _divide_attention if "q" in arguments else _divide_softmax
    split, local, result_axes = divide(arguments, layouts)
    results = op(arguments | local)
    return {
        name: split.join(results[name], whole[name], axes)
        for name, axes in result_axes.items()
        if name in results and name in whole
    }


def _divide_softmax(arguments: Values, layouts: Layouts) -> tuple[Split, Values, dict[str, Axes]]:
    """Also its backward op, from y."""
    scores = {name: arguments[name] for name in ("x", "saved", "grad") if name in arguments}
    first = next(iter(scores.values()))
    axes = PER_SCORE.dims(first.dim())
    if any(layouts[name].numbers_queries for name in layouts if arguments.get(name) is not None):
        axes.pop(QUERIES, None)  # a part would number its queries from 0
    split = Split(list(scores.values()), axes)
    local: Values = {name: split.local(tensor, axes) for name, tensor in scores.items()}
    local |= _local_options(split, arguments, layouts, first.shape)
    return split, local, {"y": axes, "grad_x": axes}


def _divide_attention(arguments: Values, layouts: Layouts) -> tuple[Split, Values, dict[str, Axes]]:
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    ragged = "cu_seqlens_q" in arguments
    token_axes = {HEADS: 1} if ragged else {BATCH: 0, HEADS: 2}
    row_axes = {HEADS: 0} if ragged else {BATCH: 0, HEADS: 1}
    split = Split([q, k, v], token_axes)
    scores = (q.shape[0], q.shape[-2], q.shape[-3], k.shape[-3])  # if ragged, only its heads count
    local = {
        "q": split.local(q, token_axes),
        "k": _local_keys(split, k, token_axes, q.shape[-2]),
        "v": _local_keys(split, v, token_axes, q.shape[-2]),
        **_local_options(split, arguments, layouts, scores),
    }
    for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"):
        if arguments.get(name) is not None:
            local[name] = split.local(arguments[name], {})
    return (
        split,
        local,
        {"out": token_axes} | dict.fromkeys(("lse", "probs", "row_maxima"), row_axes),
    )


def _local_keys(split: Split, tensor: Tensor, axes: Axes, heads: int) -> Tensor:
    """The key or value heads that this rank's query heads read."""
    key_heads = tensor.shape[-2]
    if key_heads == heads or key_heads % split.parts(HEADS) == 0:
        return split.local(tensor, axes)
    every_head = split.local(tensor, {axis: dim for axis, dim in axes.items() if axis != HEADS})
    if key_heads == 1:
        return every_head
    mine = split.local(torch.arange(heads, device=tensor.device), {HEADS: 0})
    return every_head.index_select(-2, mine // (heads // key_heads))


def _local_options(
    split: Split, arguments: Values, layouts: Layouts, scores: Sequence[int]
) -> Values:
    local = {}
    for name, layout in layouts.items():
        if isinstance(tensor := arguments.get(name), Tensor):
            own = {
                axis: dim
                for axis, dim in layout.dims(tensor.dim()).items()
                if -axis <= len(scores) and tensor.shape[dim] == scores[axis]
            }
            local[name] = split.local(tensor, own)
    if "seed" in arguments:  # ranks seeded alike draw one, and each numbers its elements from 0
        local["seed"] = seed_of_part(arguments["seed"], split.index())
    return local
