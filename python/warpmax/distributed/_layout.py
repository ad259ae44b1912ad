"""Which tokens of each sequence a rank holds.

A count is an int for a dense batch. For a packed one it is a tensor with an entry for each
document, which stays on the device.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["contiguous", "zigzag"]
Count = Any


def clamped(count: Count, most: Count) -> Count:
    """Between 0 and `most`."""
    if isinstance(count, Tensor):
        return count.clamp(max=most).clamp(min=0)
    if isinstance(most, Tensor):
        return most.clamp(max=max(count, 0))
    return max(0, min(count, most))


class Run(NamedTuple):
    """Tokens that follow each other in a rank's tensors."""

    start: Count
    length: Count
    position: Count  # of its first token in the whole sequence

    def first(self, count: Count) -> "Run":
        return Run(self.start, clamped(count, self.length), self.position)

    def without_first(self, count: Count) -> "Run":
        count = clamped(count, self.length)
        return Run(self.start + count, self.length - count, self.position + count)


def joined(runs: list[Run]) -> Run:
    """A rank's chunks of a sequence are adjacent, and only the last one in use can be short."""
    if len(runs) == 1:
        return runs[0]
    return Run(runs[0].start, runs[0].length + runs[1].length, runs[0].position)


class Chunks:
    """A sequence, or a packed batch, cut into chunks that are numbered in its own order."""

    def __init__(
        self,
        layout: Layout,
        ranks: int,
        tokens: int,
        offsets: Tensor | None = None,
        longest: int = 0,
        used: Tensor | None = None,
    ) -> None:
        """`tokens` counts one rank's. The rest describes all ranks' documents."""
        self.ranks, self.tokens, self.zigzag = ranks, tokens, layout == "zigzag"
        self.offsets = None if offsets is None else offsets.long()
        self.longest = ranks * tokens if offsets is None else longest
        if self.offsets is not None:
            self._slots = self.offsets.diff()
            self._lengths = clamped(self._slots, min(longest, ranks * tokens))
            if used is not None:
                self._lengths = clamped(used, self._lengths)

    def held_by(self, rank: int) -> list[int]:
        return [rank, 2 * self.ranks - 1 - rank] if self.zigzag else [rank]

    def least_distance(self, first: int, second: int) -> int:
        """Between tokens of two different chunks, as far as the host can know."""
        size = self.tokens
        if self.zigzag:
            size = self.tokens // 2 if self.offsets is None else 1
        return (abs(first - second) - 1) * size + 1

    def run(self, chunk: int) -> Run:
        """Its tokens that are in use, in the tensors of the rank that holds it."""
        is_second = chunk >= self.ranks
        if self.offsets is None:
            size: Count = self.tokens // 2 if self.zigzag else self.tokens
            return Run(size * is_second, size, chunk * size)
        if self.zigzag:
            size = self._slots // (2 * self.ranks)
            start = self.offsets[:-1] // self.ranks + size * is_second
            return Run(start, clamped(self._lengths - chunk * size, size), chunk * size)
        begin = self.offsets[:-1] - chunk * self.tokens
        start, end = clamped(begin, self.tokens), clamped(begin + self._lengths, self.tokens)
        return Run(start, end - start, start - begin)

    def positions(self, device: torch.device) -> Tensor:
        """`[ranks, tokens]`: where each rank's tokens stand among all ranks' tokens."""
        rank = torch.arange(self.ranks, device=device)[:, None]
        token = torch.arange(self.tokens, device=device)
        if not self.zigzag:
            return rank * self.tokens + token
        # The tokens before the first document, and those after the last, are cut like one.
        ends = token.new_zeros(1), token.new_full((1,), self.tokens)
        inner = [] if self.offsets is None else [self.offsets // self.ranks]
        starts = torch.cat([ends[0], *inner, ends[1]])
        slot = slot_of(token, starts[:-1])
        half, within = starts.diff()[slot] // 2, token - starts[slot]
        others_before = torch.where(within < half, rank, 2 * self.ranks - 2 - rank)
        return starts[slot] * self.ranks + others_before * half + within


def slot_of(token: Tensor, starts: Tensor) -> Tensor:
    return (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
