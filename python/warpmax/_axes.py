"""The axes of the scores, counted from the end, and how an option's tensor lies along them."""

from collections.abc import Sequence
from typing import NamedTuple

BATCH, HEADS, QUERIES, KEYS = -4, -3, -2, -1
OWN = 0  # for a dimension that lies along none of them


class Layout(NamedTuple):
    """What vmap, DTensor and the tiled derivatives need to know of an option."""

    # Those of a tensor's last dimensions. None: it broadcasts against scores of any rank.
    axes: tuple[int, ...] | None = ()
    numbers_queries: bool = False  # so a part of the queries cannot be worked on alone

    def along(self, rank: int) -> Sequence[int]:
        """The axis of each dimension of a tensor of that rank."""
        return range(-rank, 0) if self.axes is None else self.axes[len(self.axes) - rank :]

    def dims(self, rank: int) -> dict[int, int]:
        """For each axis but the keys, which dimension of a tensor of that rank lies along it."""
        return {axis: dim for dim, axis in enumerate(self.along(rank)) if axis < KEYS}


PER_SCORE = Layout(None)
