"""The ranks of a split sequence, run in turn in one process with nothing sent. Tests use it too."""

from collections.abc import Sequence

from torch import Tensor

from warpmax._arguments import working_type
from warpmax._attention import read_arguments
from warpmax._ops.op import Results
from warpmax._ops.options import Arguments
from warpmax.distributed._layout import Layout
from warpmax.distributed._passes import Backward, Forward


class RanksInTurn:
    def __init__(
        self,
        parts: Sequence[Sequence[Tensor]],
        layout: Layout,
        options: Arguments,
        ragged: Arguments,
    ) -> None:
        """`parts` holds each rank's q, k and v."""
        self.parts, self.layout = parts, layout
        q, k, v = parts[0]
        self.shared = read_arguments(q, k, v, dict(options), dict(ragged), False, False)

    def _arguments(self, rank: int) -> Arguments:
        return self.shared | dict(zip("qkv", self.parts[rank], strict=True))

    def forward(self, rank: int) -> Results:
        work = Forward(self._arguments(rank), self.layout, rank, len(self.parts))
        for hop in range(len(self.parts)):
            source = (rank - hop) % len(self.parts)
            work.visit(source, *self.parts[source][1:])
        return work.results()

    def zero_sums(self) -> list[list[Tensor]]:
        """For each rank's gradients of k and v."""
        return [[t.new_zeros(t.shape, dtype=working_type(t)) for t in p[1:]] for p in self.parts]

    def backward(self, rank: int, results: Results, sums: list[list[Tensor]]) -> Results:
        """`results` are the forward pass's, with their gradients. It adds its shares to `sums`."""
        work = Backward(self._arguments(rank) | results, self.layout, rank, len(self.parts))
        for source, (_, k, v) in enumerate(self.parts):
            for total, share in zip(sums[source], work.visit(source, k, v), strict=True):
                total.add_(share)
        return work.results(*sums[rank])
