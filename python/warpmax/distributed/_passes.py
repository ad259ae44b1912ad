"""One rank's forward and backward pass, over the keys that an exchange brings to it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._arguments import working_type
from .._ops.attention import BACKWARD, forward
from .._ops.op import Results
from .._ops.options import Arguments
from ._layout import Chunks, Layout
from ._merge import Merge
from ._piece_call import alibi_on_diagonal, piece_arguments, summed, tokens_in
from ._pieces import MOST_PIECES, Piece, Plan

_SEED_BYTES = 8


def chunks_of(arguments: Arguments, side: str, layout: Layout, ranks: int) -> Chunks:
    return Chunks(
        layout,
        ranks,
        arguments[side].shape[-3],
        arguments.get(f"cu_seqlens_{side}"),
        arguments.get(f"max_seqlen_{side}", 0),
        arguments.get(f"seqused_{side}"),
    )


def _shifted_lse(lse: Tensor, residual: Tensor, shift: Tensor | float) -> tuple[Tensor, Tensor]:
    """The kernels hold a log-sum-exp rounded, with what the rounding lost. A float `shift` is 0."""
    if not isinstance(shift, Tensor):
        return lse, residual
    large = lse.double() + shift
    rounded = (large + residual).to(lse.dtype)
    return rounded, (large - rounded + residual).to(lse.dtype).masked_fill(rounded.isneginf(), 0)


class _Pass:
    def __init__(self, arguments: Arguments, layout: Layout, rank: int, ranks: int) -> None:
        """`arguments` are those of attention's op, with this rank's q, k and v."""
        self.arguments, self.rank, self.ranks = arguments, rank, ranks
        self.plan = Plan(
            chunks_of(arguments, "q", layout, ranks),
            chunks_of(arguments, "k", layout, ranks),
            (arguments.get("left"), arguments.get("right")),
            "alibi_slopes" in arguments,
        )

    def _calls(self, source: int, k: Tensor, v: Tensor) -> Iterator[tuple[Piece, Arguments]]:
        first = (self.rank * self.ranks + source) * MOST_PIECES
        for index, piece in enumerate(self.plan.pieces(self.rank, source), first):
            yield piece, piece_arguments(self.arguments, piece, k, v, index)


class Forward(_Pass):
    def __init__(self, arguments: Arguments, layout: Layout, rank: int, ranks: int) -> None:
        super().__init__(arguments, layout, rank, ranks)
        self._merge = Merge(arguments["q"], arguments["v"])
        self._maxima = None
        if arguments.get("wants_maxima"):
            q = arguments["q"]
            self._maxima = q.new_full(q[..., 0].mT.shape, -torch.inf, dtype=torch.float64)

    def visit(self, source: int, k: Tensor, v: Tensor) -> None:
        for piece, arguments in self._calls(source, k, v):
            self._merge.make_room()
            self._add(piece, forward(arguments | {"wants_lse": True}))

    def _add(self, piece: Piece, found: Results) -> None:
        lse, residual = found["lse"], found["lse_residual"]
        if "seed" in self.arguments:  # then it is flat, and starts with a copy of the seed
            residual = residual.narrow(0, _SEED_BYTES // lse.itemsize, lse.numel()).view_as(lse)
        alibi = alibi_on_diagonal(self.arguments, piece)
        self._merge.add(piece.queries, found["out"], *_shifted_lse(lse, residual, alibi))
        if self._maxima is not None:
            maxima = tokens_in(piece.queries, self._maxima, -1)
            maxima.copy_(maxima.maximum(found["row_maxima"].double() + alibi))

    def results(self) -> Results:
        found = self._merge.results()
        if self._maxima is not None:
            found["row_maxima"] = self._maxima.to(found["lse"].dtype)
        return found


class Backward(_Pass):
    """Given the merged `out` and `lse`, a piece's kernel finds its own share of each gradient."""

    def __init__(self, arguments: Arguments, layout: Layout, rank: int, ranks: int) -> None:
        super().__init__(arguments, layout, rank, ranks)
        q = arguments["q"]
        self._grad_q = q.new_zeros(q.shape, dtype=working_type(q))
        self._sink_rows = torch.zeros_like(arguments["lse"]) if "sink" in arguments else None

    def visit(self, source: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """Gives this rank's share of the gradients of `k` and `v`."""
        of_k, of_v = [], []
        for piece, arguments in self._calls(source, k, v):
            found = BACKWARD(arguments | self._rows(piece))
            tokens_in(piece.queries, self._grad_q).add_(found["grad_q"])
            of_k.append((piece.keys, found["grad_k"]))
            of_v.append((piece.keys, found["grad_v"]))
            if self._sink_rows is not None and piece.side == 0:
                tokens_in(piece.queries, self._sink_rows, -1).add_(found["sink_rows"])
        return [summed(of_k, k), summed(of_v, v)]

    def _rows(self, piece: Piece) -> Arguments:
        rows: Arguments = {
            name: tokens_in(piece.queries, self.arguments[name], 1 if "out" in name else -1)
            for name in ("out", "grad_out", "lse", "lse_residual", "grad_lse")
            if name in self.arguments
        }
        alibi = alibi_on_diagonal(self.arguments, piece)
        rows["lse"], rows["lse_residual"] = _shifted_lse(rows["lse"], rows["lse_residual"], -alibi)
        return rows

    def results(self, grad_k: Tensor, grad_v: Tensor) -> Results:
        dtype = self.arguments["q"].dtype
        gradients = {"grad_q": self._grad_q, "grad_k": grad_k, "grad_v": grad_v}
        return {name: t.to(dtype) for name, t in gradients.items()} | {"sink_rows": self._sink_rows}
