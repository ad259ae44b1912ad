"""An attention call cut into tiles, each some queries with all the keys that they may see."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compact_masks import in_hidden_blocks, outside_ranges
from .._ops.options import LAYOUTS, Arguments

# A tile's derivative holds a few dozen tensors of this many numbers.
MOST_SCORES = 2**22
# Short tiles follow a band more closely.
_MOST_QUERIES = 512


class _Sequences(NamedTuple):
    """Those of one length: a whole dense batch, or one of a ragged batch."""

    batch: range
    queries: range  # among the tokens of q
    keys: range


class Tile(NamedTuple):
    scores: tuple[slice, slice, slice, slice]  # its batch, heads, queries and keys
    key_heads: slice
    sequences: _Sequences
    diagonal: int  # which of its keys lies on its first query's diagonal
    is_ragged: bool

    def part(self, name: str, tensor: Tensor) -> Tensor:
        """A view of an argument or result as a dense call has it. The sink is given per row."""
        batch, heads, queries, keys = self.scores
        first: Any = None if self.is_ragged else batch
        if name in ("k", "v"):
            return tensor[first, _among(self.sequences.keys, keys), self.key_heads]
        if name in ("q", "out"):
            return tensor[first, _among(self.sequences.queries, queries), heads]
        if name in ("lse", "sink"):
            return tensor[first, heads, _among(self.sequences.queries, queries)]
        if name == "probs":
            return tensor[self.scores]
        return _narrowed(tensor, (self.scores[at] for at in LAYOUTS[name].along(tensor.dim())))

    def hidden(self, arguments: Arguments) -> Tensor | None:
        """What `hide`, `ranges` and `hide_blocks` hide of its scores."""
        batch, heads, queries, keys = self.scores
        masks = [self.part("hide", arguments["hide"]).bool()] if "hide" in arguments else []
        if "ranges" in arguments:
            ranges = arguments["ranges"][None] if self.is_ragged else arguments["ranges"]
            rows = _narrowed(ranges, (batch, heads, _among(self.sequences.queries, queries)))
            masks.append(outside_ranges(rows, keys.start, keys.stop))
        if "hide_blocks" in arguments:
            blocks = arguments["hide_blocks"]
            planes = _narrowed(blocks[(None,) * (4 - blocks.dim())], (batch, heads))
            size = arguments["block_rows"], arguments["block_keys"]
            tokens = (range(part.start, part.stop) for part in (queries, keys))
            masks.append(in_hidden_blocks(planes, size, *tokens))
        return functools.reduce(torch.logical_or, masks) if masks else None


def _narrowed(tensor: Tensor, parts: Iterable[slice]) -> Tensor:
    """Along its first dimensions, but for those that are broadcast."""
    pairs = zip(parts, tensor.shape, strict=False)
    return tensor[tuple(slice(None) if size == 1 else part for part, size in pairs)]


def _among(tokens: range, part: slice) -> slice:
    return slice(tokens.start + part.start, tokens.start + part.stop)


def _cut(whole: range, step: int) -> list[slice]:
    return [slice(first, min(first + step, whole.stop)) for first in whole[::step]]


def _packed(arguments: Arguments, side: str) -> list[range]:
    """Clamped as the kernels clamp them. Reading the offsets waits for the GPU."""
    offsets = arguments[f"cu_seqlens_{side}"].clamp(0, len(arguments[side])).long()
    lengths = offsets.diff().clamp(max=arguments[f"max_seqlen_{side}"])
    lengths = lengths.minimum(arguments.get(f"seqused_{side}", lengths)).clamp(min=0)
    return list(map(range, offsets[:-1].tolist(), (offsets[:-1] + lengths).tolist()))


def _sequences(arguments: Arguments) -> list[_Sequences]:
    q, k = arguments["q"], arguments["k"]
    if "cu_seqlens_q" not in arguments:
        return [_Sequences(range(len(q)), range(q.shape[1]), range(k.shape[1]))]
    sides = zip(_packed(arguments, "q"), _packed(arguments, "k"), strict=True)
    return [_Sequences(range(index, index + 1), *both) for index, both in enumerate(sides)]


def _seen_keys(arguments: Arguments, queries: slice, diagonal: int, keys: int) -> slice:
    begin = queries.start + diagonal - arguments["left"] if "left" in arguments else 0
    end = queries.stop + diagonal + arguments["right"] if "right" in arguments else keys
    begin = min(max(begin, 0), keys)
    return slice(begin, min(max(end, begin), keys))


def tiles_of(arguments: Arguments) -> Iterator[Tile]:
    heads, key_heads = arguments["q"].shape[-2], arguments["k"].shape[-2]
    if not arguments["q"].numel():
        return
    group, is_ragged = heads // key_heads, "cu_seqlens_q" in arguments
    for sequences in _sequences(arguments):
        queries, keys = len(sequences.queries), len(sequences.keys)
        diagonal = 0 if arguments.get("top_left") else keys - queries
        # Queries fill a tile first, as they share the cost of its keys.
        room = MOST_SCORES // (group * max(keys, 1))
        cuts = []
        for whole, most in (
            (range(queries), _MOST_QUERIES),
            (range(key_heads), room),
            (sequences.batch, room),
        ):
            step = max(min(len(whole), most, room), 1)
            cuts.append(_cut(whole, step))
            room //= step
        for rows, own_key_heads, batch in itertools.product(*cuts):
            own_heads = slice(own_key_heads.start * group, own_key_heads.stop * group)
            seen = _seen_keys(arguments, rows, diagonal, keys)
            own_diagonal = diagonal + rows.start - seen.start
            yield Tile(
                (batch, own_heads, rows, seen), own_key_heads, sequences, own_diagonal, is_ragged
            )
