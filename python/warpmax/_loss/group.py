"""A vocabulary that is split among the ranks of a process group."""

import torch
from torch import Tensor, distributed

from .._derivatives import autograd
from .._ops import python_op, vmap
from .._ops.op import Results
from .._ops.options import Arguments


def read_group(group: distributed.ProcessGroup | None) -> Arguments:
    """An op takes a group by its name."""
    if group is not None and not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            f"group got {type(group).__name__}; it takes None or a torch.distributed.ProcessGroup "
            "that this rank is in"
        )
    if group is None or group.size() == 1:
        return {"rank": 0, "ranks": 1}
    return {"group": group.group_name, "rank": group.rank(), "ranks": group.size()}


def across_ranks(tensor: Tensor, how: str, call: Arguments) -> Tensor:
    """The ranks' "sum" or "max", or a "copy" of what all hold alike, for each to use on its part.

    All ranks work out the same loss, so a sum and a copy are each other's gradient.
    """
    if "group" not in call:
        return tensor
    return _ACROSS.dispatch({"tensor": tensor, "how": how, "group": call["group"]})["result"]


def merged(sums: Results, weight_total: Tensor | int, call: Arguments) -> Results:
    """The sums over the whole vocabulary. `weight_total` is that of this rank's class weights."""
    top = across_ranks(sums["max"], "max", call)
    shift = (sums["max"] - top).clamp_min(torch.finfo(top.dtype).min)
    factor = shift.exp()
    shifted = {"weight_sum": factor * sums["weight_sum"], "target_score": sums["target_score"]}
    if "score_sum" in sums:
        shifted["score_sum"] = sums["score_sum"] + shift * weight_total
    if "moment" in sums:
        near_shift = shift.where(factor != 0, 0)  # or its gradient could be inf times 0
        shifted["moment"] = factor * sums["moment"] + near_shift * shifted["weight_sum"]
    totals = across_ranks(torch.stack(list(shifted.values())), "sum", call)
    return {"max": top, **dict(zip(shifted, totals.unbind(), strict=True))}


def _reduce(call: Arguments) -> Results:
    result = call["tensor"].clone(memory_format=torch.contiguous_format)
    if call["how"] != "copy":
        group = torch._C._distributed_c10d._resolve_process_group(call["group"])
        distributed.all_reduce(result, getattr(distributed.ReduceOp, call["how"].upper()), group)
    return {"result": result}


def _mapped(samples: int, call: Arguments, dims: vmap.Dims) -> Results:
    return _ACROSS.dispatch(call | {"tensor": vmap.samples_first(call, "tensor", dims, samples)})


class _OfAcross:
    results = ("result",)

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return {"how": arguments["how"], "group": arguments["group"]}

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        how = {"sum": "copy", "copy": "sum"}[kept["how"]]
        return {"tensor": across_ranks(grads["result"], how, kept)} if grads else {}

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        return _ACROSS.dispatch(arguments | tangents)


_ACROSS = python_op.define(
    "across_ranks",
    {"tensor": "Tensor", "how": "str", "group": "str"},
    None,
    _OfAcross.results,
    _reduce,
    lambda call: {"result": call["tensor"].new_empty(call["tensor"].shape)},
)
vmap.register(_ACROSS, _mapped)
autograd.register(_ACROSS, _OfAcross())
