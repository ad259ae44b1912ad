"""Cuts the scores of one rank's queries and one rank's keys into pieces that the kernels take.

A kernel measures windows and ALiBi from the diagonal of its own call, and between two chunks that
is not the sequence's diagonal. So such a piece is a rectangle that shows all its keys, or a
triangle whose own diagonal is its edge.
"""

from typing import NamedTuple

from torch import Tensor

from .._arguments import Window
from ._layout import Chunks, Run, joined

MOST_PIECES = 12  # four pairs of chunks, each in three pieces
RECTANGLE, LOWER, UPPER = (None, None), (None, 0), (0, None)


class Piece(NamedTuple):
    queries: Run
    keys: Run
    window: Window  # about the diagonal that starts at its top left
    side: int  # its keys come before its queries (1), after them (-1), or are the same tokens (0)


class Plan(NamedTuple):
    queries: Chunks
    keys: Chunks
    window: Window
    has_alibi: bool

    def sees(self, rank: int, source: int) -> bool:
        return bool(self._visible_pairs(rank, source))

    def pieces(self, rank: int, source: int) -> list[Piece]:
        """They do not overlap, and the pieces with a side of 0 hold each query once."""
        pairs = self._visible_pairs(rank, source)
        if pairs and self._needs_only_order():
            # Then the visible pairs form one rectangle, or the rank's own triangle.
            queries = joined([self.queries.run(chunk) for chunk in sorted({q for q, _ in pairs})])
            keys = joined([self.keys.run(chunk) for chunk in sorted({k for _, k in pairs})])
            is_own = rank == source
            return [Piece(queries, keys, self.window if is_own else RECTANGLE, 0 if is_own else 1)]
        pieces = [piece for pair in pairs for piece in self._cut(*pair)]
        if self.has_alibi:
            pieces = [triangle for piece in pieces for triangle in _triangles(piece)]
        return [p for p in pieces if not (_is_empty(p.queries) or _is_empty(p.keys))]

    def _needs_only_order(self) -> bool:
        return not self.has_alibi and all(bound in (None, 0) for bound in self.window)

    def _visible_pairs(self, rank: int, source: int) -> list[tuple[int, int]]:
        return [
            (q, k)
            for q in self.queries.held_by(rank)
            for k in self.keys.held_by(source)
            if q == k or self._reaches(self.queries.least_distance(q, k), self.window[k > q])
        ]

    def _reaches(self, distance: int, bound: int | None) -> bool:
        is_packed = self.queries.offsets is not None
        within_document = not is_packed or distance < self.queries.longest
        return within_document and (bound is None or distance <= bound)

    def _cut(self, query_chunk: int, key_chunk: int) -> list[Piece]:
        queries, keys = self.queries.run(query_chunk), self.keys.run(key_chunk)
        if query_chunk == key_chunk:
            return [Piece(queries, keys, self.window, 0)]
        side = 1 if key_chunk < query_chunk else -1
        bound = self.window[side < 0]
        if bound is None or bound >= self.queries.longest:
            return [Piece(queries, keys, RECTANGLE, side)]
        # The window's edge is where key - query = edge, counting from the runs' starts.
        edge = queries.position - keys.position - side * bound
        beyond = queries.without_first(-edge), keys.without_first(edge)
        if side > 0:
            return [Piece(queries.first(-edge), keys, RECTANGLE, 1), Piece(*beyond, UPPER, 1)]
        return [Piece(queries, keys.first(edge), RECTANGLE, -1), Piece(*beyond, LOWER, -1)]


def _triangles(piece: Piece) -> list[Piece]:
    """ALiBi's distance is linear on each side of a call's diagonal, and not across it."""
    if piece.side == 0 or piece.window != RECTANGLE:
        return [piece]
    upper = piece._replace(keys=piece.keys.without_first(1), window=UPPER)
    return [piece._replace(window=LOWER), upper]


def _is_empty(run: Run) -> bool:
    return not isinstance(run.length, Tensor) and run.length == 0
