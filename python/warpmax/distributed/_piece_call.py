"""One piece as a call of attention's kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._arguments import working_type
from .._ops.options import Arguments
from .._seeds import seed_of_part
from ._layout import Run, slot_of
from ._pieces import LOWER, Piece


def tokens_in(run: Run, tensor: Tensor, dim: int = 1) -> Tensor:
    """A packed call takes whole tensors, and gives zeros for the tokens outside its runs."""
    return tensor if isinstance(run.start, Tensor) else tensor.narrow(dim, run.start, run.length)


def piece_arguments(whole: Arguments, piece: Piece, k: Tensor, v: Tensor, index: int) -> Arguments:
    """`whole` has the rank's own arguments, and `index` numbers the piece among all ranks'."""
    arguments = whole | {
        "q": tokens_in(piece.queries, whole["q"]),
        "k": tokens_in(piece.keys, k),
        "v": tokens_in(piece.keys, v),
        "left": piece.window[0],
        "right": piece.window[1],
        "top_left": True,
    }
    if "cu_seqlens_q" in whole:
        for side, run in (("q", piece.queries), ("k", piece.keys)):
            arguments[f"cu_seqlens_{side}"] = torch.nn.functional.pad(
                run.start, (0, 1), value=len(k)
            )
            arguments[f"seqused_{side}"] = run.length
    if "seed" in whole:
        arguments["seed"] = seed_of_part(whole["seed"], index)
    if piece.side != 0:
        arguments["sink"] = None  # it counts once
        # The true distance grows away from the triangle's diagonal, or it shrinks.
        if "alibi_slopes" in whole and (piece.window == LOWER) != (piece.side > 0):
            arguments["alibi_slopes"] = -whole["alibi_slopes"]
    return {name: value for name, value in arguments.items() if value is not None}


def alibi_on_diagonal(whole: Arguments, piece: Piece) -> Tensor | float:
    """What ALiBi adds to all of a piece's scores beyond what its kernel does, shaped like `lse`."""
    if "alibi_slopes" not in whole or piece.side == 0:
        return 0.0
    distance = piece.side * (piece.queries.position - piece.keys.position)
    slopes = whole["alibi_slopes"].double()
    if not isinstance(distance, Tensor):
        return -distance * slopes[..., None]
    token = torch.arange(len(whole["q"]), device=slopes.device)
    return (-distance[:, None] * slopes)[slot_of(token, piece.queries.start)].T


def summed(parts: Iterable[tuple[Run, Tensor]], like: Tensor) -> Tensor:
    """The pieces' gradients of `like`, added up in the working type and rounded once."""
    parts = list(parts)
    if len(parts) == 1 and parts[0][1].shape == like.shape:
        return parts[0][1]
    total = like.new_zeros(like.shape, dtype=working_type(like) if len(parts) > 1 else like.dtype)
    for run, part in parts:
        tokens_in(run, total).add_(part)
    return total.to(like.dtype)
