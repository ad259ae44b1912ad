"""Joins attention over several sets of keys into attention over all of them."""

from torch import Tensor

from .._ops.attention import MERGE
from .._ops.op import Results
from ._layout import Run

_PIECES_AT_ONCE = 4  # Merge::kMostPieces


class Merge:
    """It holds a few pieces back, so that the sums pass through memory less often."""

    def __init__(self, q: Tensor, v: Tensor) -> None:
        self._like = {"q": q, "v": v}
        self._earlier: list[Tensor] = []
        self._pieces: list[tuple[Tensor, Tensor, Tensor, int]] = []

    def make_room(self) -> None:
        """Call it before a piece is computed, which can then reuse the others' memory."""
        if len(self._pieces) == _PIECES_AT_ONCE:
            self._earlier = list(self._merged(is_last=False).values())

    def add(self, queries: Run, out: Tensor, lse: Tensor, residual: Tensor) -> None:
        start = 0 if isinstance(queries.start, Tensor) else queries.start  # as in tokens_in()
        self._pieces.append((out, lse, residual, start))

    def results(self) -> Results:
        return self._merged(is_last=True)

    def _merged(self, is_last: bool) -> Results:
        pieces, self._pieces = self._pieces, []
        names = "outs", "lses", "residuals", "starts"
        lists = {name: [piece[n] for piece in pieces] for n, name in enumerate(names)}
        return MERGE.dispatch(self._like | lists | {"earlier": self._earlier, "is_last": is_last})
