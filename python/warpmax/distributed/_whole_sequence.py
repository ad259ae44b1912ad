"""The ways that give a rank whole sequences of keys, so that it makes one ordinary call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup
from torch.distributed import _functional_collectives as collectives

from .._axes import HEADS
from .._ops.attention import forward
from .._ops.op import Results
from .._ops.options import LAYOUTS, Arguments
from .._seeds import seed_of_part
from .._window import outside
from ._layout import Chunks, Layout
from ._op import NO_FORWARD_MODE
from ._passes import chunks_of

_TOKENS, _HEADS = -3, -2  # dimensions of q, k and v, dense or packed


def _collective(parts: Tensor, group: ProcessGroup) -> Tensor:
    received = collectives.all_to_all_single(parts.contiguous(), None, None, group)
    return received.wait() if isinstance(received, collectives.AsyncCollectiveTensor) else received


class _AllToAll(torch.autograd.Function):
    """It is its own derivative. The collective's drops tangents, and `torch.func` refuses it."""

    @staticmethod
    def forward(parts: Tensor, group: ProcessGroup) -> Tensor:
        return _collective(parts.detach(), group)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_ad._set_fwd_grad_enabled(True):  # for the outer levels of `torch.func`
            return _AllToAll.apply(tangent, ctx.group)


def _all_to_all(parts: Tensor, group: ProcessGroup) -> Tensor:
    """Rank `r` gets `parts[r]` of every rank."""
    if not torch.compiler.is_compiling():
        return _AllToAll.apply(parts, group)
    if forward_ad._current_level >= 0:  # Dynamo takes no Function with a jvp
        raise NotImplementedError(NO_FORWARD_MODE)
    return _collective(parts, group)


def _trade(x: Tensor, group: ProcessGroup, scatter: int, gather: int) -> Tensor:
    """Splits one dimension among the ranks, and joins their parts along another."""
    parts = x.unflatten(scatter, (group.size(), x.shape[scatter] // group.size()))
    received = _all_to_all(parts.movedim(scatter - 1, 0), group)
    return received.movedim(0, gather - 1).flatten(gather - 1, gather)


def _order(chunks: Chunks, device: torch.device) -> Tensor | None:
    """What puts the ranks' tokens in sequence. Sorted, it is a permutation for any offsets."""
    return chunks.positions(device).flatten().argsort() if chunks.zigzag else None


def _reordered(x: Tensor, order: Tensor | None, dim: int = _TOKENS) -> Tensor:
    return x if order is None else x.index_select(dim, order)


def _own_seed(arguments: Arguments, group: ProcessGroup) -> Arguments:
    return {"seed": seed_of_part(arguments["seed"], group.rank())} if "seed" in arguments else {}


def attend_by_heads(arguments: Arguments, group: ProcessGroup, layout: Layout) -> Results:
    """Trades a share of the tokens for a share of the heads, and the results back."""
    q, ranks = arguments["q"], group.size()
    heads, key_heads = q.shape[_HEADS], arguments["k"].shape[_HEADS]
    if heads % ranks:
        raise ValueError(
            f"q got {heads} heads; exchange='all_to_all' takes a multiple of the group's {ranks} "
            "ranks, and the other exchanges take any number"
        )
    orders = {side: _order(chunks_of(arguments, side, layout, ranks), q.device) for side in "qk"}
    local = {"q": _reordered(_trade(q, group, _HEADS, _TOKENS), orders["q"])}
    copies = min([count for count in range(1, ranks + 1) if key_heads * count % ranks == 0])
    for name in "kv":
        x = arguments[name]
        repeated = x.unsqueeze(_HEADS).expand(*x.shape[:-1], copies, -1).flatten(-3, -2)
        local[name] = _reordered(_trade(repeated, group, _HEADS, _TOKENS), orders["k"])
    for name, option in LAYOUTS.items():
        if isinstance(tensor := arguments.get(name), Tensor):
            dim = option.dims(tensor.dim())[HEADS]
            local[name] = tensor.unflatten(dim, (ranks, heads // ranks)).select(dim, group.rank())

    found = forward(arguments | local | _own_seed(arguments, group))
    back = None if orders["q"] is None else orders["q"].argsort()
    results = {"out": _trade(_reordered(found["out"], back), group, _TOKENS, _HEADS).contiguous()}
    for name, flag in (("lse", "wants_lse"), ("row_maxima", "wants_maxima")):
        if arguments.get(flag):
            results[name] = _trade(_reordered(found[name], back, -1), group, -1, -2).contiguous()
    return results


def attend_to_gathered_keys(arguments: Arguments, group: ProcessGroup, layout: Layout) -> Results:
    """For a dense call whose `hide` or `bias` spans this rank's queries and all ranks' keys."""
    device, ranks = arguments["q"].device, group.size()
    keys = chunks_of(arguments, "k", layout, ranks)
    order, local = _order(keys, device), {}
    for name in "kv":
        x = arguments[name]
        gathered = _all_to_all(x.expand(ranks, *x.shape), group).transpose(0, 1).flatten(1, 2)
        local[name] = _reordered(gathered, order)
    window = arguments.get("left"), arguments.get("right")
    if window != (None, None):  # a rank's queries lie on no one diagonal
        positions = keys.positions(device)[group.rank(), :, None]
        hide = outside(window, positions, torch.arange(ranks * keys.tokens, device=device))
        local["hide"] = arguments["hide"] | hide if "hide" in arguments else hide
    unbounded = {name: value for name, value in arguments.items() if name not in ("left", "right")}
    return forward(unbounded | local | _own_seed(arguments, group))
