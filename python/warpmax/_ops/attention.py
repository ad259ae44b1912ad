"""Attention's ops, with their rules for vmap and counting FLOPs."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from .._axes import BATCH
from . import vmap
from .op import Op, Results
from .options import LAYOUTS, Arguments

ATTENTION = Op("attention")
AND_MAXIMA = Op("attention_and_maxima")
AND_TANGENTS = Op("attention_and_tangents")
BACKWARD = Op("attention_backward")
DROPOUT_FACTORS = Op("attention_dropout_factors")
MERGE = Op("attention_merge")


def forward(arguments: Arguments) -> Results:
    """Attention's op, or with "wants_maxima" the one that also gives "row_maxima"."""
    if not arguments.get("wants_maxima"):
        return ATTENTION(arguments)
    own = {name: value for name, value in arguments.items() if name != "wants_maxima"}
    if own.get("batch_invariant"):  # exact maxima would change its last bits
        return AND_MAXIMA(own | {"batch_invariant": False}) | ATTENTION(own)
    return AND_MAXIMA(own)


def _differs_by_batch(name: str, value: Any) -> bool:
    if name not in LAYOUTS or not isinstance(value, Tensor):
        return False
    dim = LAYOUTS[name].dims(value.dim()).get(BATCH)
    return dim is not None and value.shape[dim] != 1


def _mapped(op: Op, samples: int, arguments: Arguments, dims: vmap.Dims) -> Results:
    """Samples join the batch, unless that would copy an option out to the scores' size."""
    if (
        dims.keys() != {"q", "k", "v"}
        or "cu_seqlens_q" in arguments
        or "seed" in arguments
        or any(arguments[name].dim() != 5 for name in dims)
        or any(_differs_by_batch(name, value) for name, value in arguments.items())
    ):
        return vmap.by_loop(op, samples, arguments, dims)
    tokens = {name: arguments[name].movedim(dim, 0) for name, dim in dims.items()}
    results = op.dispatch(arguments | {n: t.flatten(0, 1) for n, t in tokens.items()})
    return {name: result.unflatten(0, tokens["q"].shape[:2]) for name, result in results.items()}


def sequence_lengths(arguments: Arguments, side: str) -> list[int]:
    offsets, longest = arguments[f"cu_seqlens_{side}"], arguments[f"max_seqlen_{side}"]
    if offsets.is_meta or is_fake(offsets):
        return [longest] * (len(offsets) - 1)
    lengths = offsets.diff().clamp(0, longest)
    return lengths.minimum(arguments.get(f"seqused_{side}", lengths)).tolist()


def _flops(op: Op, of_heads: int, of_values: int, *values: Any, **_: Any) -> int:
    """As PyTorch counts its own attention: every score of each sequence, hidden or not.

    The two numbers say how many of the op's products run over a head, and over a value.
    """
    arguments = op.named(values)
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    if "cu_seqlens_q" in arguments:
        pairs = zip(sequence_lengths(arguments, "q"), sequence_lengths(arguments, "k"), strict=True)
        scores = sum(queries * keys for queries, keys in pairs)
    else:
        scores = q.shape[0] * q.shape[1] * k.shape[1]
    return 2 * scores * q.shape[-2] * (of_heads * q.shape[-1] + of_values * v.shape[-1])


vmap.register(BACKWARD, functools.partial(vmap.by_loop, BACKWARD))
for _op in (ATTENTION, AND_MAXIMA):
    vmap.register(_op, functools.partial(_mapped, _op))
    register_flop_formula(getattr(torch.ops.warpmax, _op.name), get_raw=True)(
        functools.partial(_flops, _op, 1, 1)
    )
register_flop_formula(torch.ops.warpmax.attention_backward, get_raw=True)(
    functools.partial(_flops, BACKWARD, 3, 2)
)
register_flop_formula(torch.ops.warpmax.attention_and_tangents, get_raw=True)(
    functools.partial(_flops, AND_TANGENTS, 3, 3)
)
