"""Finding the documents of a batch, from their offsets or from `position_ids`."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig
from transformers.utils.import_utils import is_tracing

from .. import masks
from .._compact_masks import within
from ._mask import Documents, Mask

# By `position_ids`: what `shared_by_layers` made, and the layers that have had it.
_SHARED = WeakIdKeyDictionary()


def attends_over_text(layer: nn.Module) -> bool:
    """A vision or audio tower may inherit the text's offsets, which say nothing of its tokens."""
    config = getattr(layer, "config", None)
    return not isinstance(config, PreTrainedConfig) or hasattr(config, "vocab_size")


def given_documents(keywords: dict[str, Any], q: Tensor, k: Tensor) -> Documents | None:
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets_q is None and offsets_k is None:
        return None
    if not isinstance(offsets_q, Tensor) or not isinstance(offsets_k, Tensor):
        raise TypeError(
            f"cu_seq_lens_q and cu_seq_lens_k got {type(offsets_q).__name__} and "
            f"{type(offsets_k).__name__}; they take two tensors, or neither"
        )
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if batch > 1 and queries != keys:
        raise ValueError(
            f"cu_seq_lens_q got a batch of {batch} rows with {queries} queries and {keys} keys; "
            "it takes one row, or as many keys as queries"
        )
    longest_q = _longest(keywords.get("max_length_q"), batch * queries)
    longest_k = _longest(keywords.get("max_length_k"), batch * keys)
    return Documents(offsets_q, offsets_k, longest_q, longest_k).to(q.device)


def in_every_row(documents: Documents, batch: int, tokens: int) -> Documents:
    """A tower's loop cuts all rows at the same offsets."""
    firsts = torch.arange(batch, device=documents.offsets_q.device)[:, None] * tokens
    ends = (firsts + documents.offsets_q[1:]).flatten()
    offsets = torch.nn.functional.pad(ends, (1, 0))
    return documents._replace(offsets_q=offsets, offsets_k=offsets)


def _check_counts_padding(documents: Documents, tokens: int) -> None:
    """flash-attn's offsets leave the padding out, and would part the wrong tokens."""
    if not is_tracing(documents.offsets_q) and (last := int(documents.offsets_q[-1])) != tokens:
        raise ValueError(
            f"cu_seq_lens_q ends at {last}; beside a mask it counts all {tokens} tokens of the "
            "batch, the padding too"
        )


def _longest(given: int | Tensor | None, tokens: int) -> int:
    """Reading a tensor would wait for the device in every layer, and a loose bound is as right."""
    return tokens if given is None or isinstance(given, Tensor) else given


def documents_of(ids: Tensor) -> Documents:
    """Each run of equal `ids` in a row is a document."""
    starts = torch.ones_like(ids, dtype=torch.bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
    longest = int(offsets.diff().max())
    return Documents(offsets, offsets, longest, longest)


def marking_positions(keywords: dict[str, Any], mask: Mask) -> Tensor | None:
    """The layer's `position_ids`, where a restart in them marks a document.

    "flash_attention_2" looks for documents in a batch of one row, and transformers' masks in
    any batch without a cache.
    """
    positions = keywords.get("position_ids")
    batch, _, queries, _ = mask.shape
    if mask.may_be_packed is False or not isinstance(positions, Tensor):
        return None
    if batch > 1 and keywords.get("use_cache") is not False:
        return None
    if positions.shape in ((1, queries), (batch, queries)):
        return positions
    has_axes = batch == 1 and positions.shape[1:] == (1, queries)
    return positions if has_axes else None


def packed_by(positions: Tensor, mask: Mask) -> Mask:
    """`mask`, with a new document wherever `positions` returns to its row's least value."""
    if mask.packed is not None and not is_tracing(positions):
        marked_by, version, packed = mask.packed
        if marked_by is positions and version == _version(positions):
            return packed
    batch, _, queries, keys = mask.shape
    starts = positions == positions.amin(-1, keepdim=True)
    if starts.dim() == 3:  # an image's rows start again within a document, but not all axes at once
        starts = starts.all(0)
    ids = (starts.to(mask.device) & mask.may_be_packed).cumsum(1).expand(batch, -1)
    packed = Mask(
        mask.shape, mask.dtype, mask.device, mask.window, mask.align, mask.hide, mask.ranges
    )
    tracing = is_tracing(ids)
    if tracing or not torch.equal(ids[:, 0], ids[:, -1]):
        if tracing or mask.hide is not None or mask.ranges is not None:
            # Any further keys are a static cache's empty slots, or those of a row not packed.
            key_ids = torch.cat([ids, ids[:, -1:].expand(-1, keys - queries)], 1)
            packed.ranges = within(mask.ranges, masks.documents(key_ids)[:, :, :queries])
        else:
            packed.documents = documents_of(ids)
    if not tracing:  # a compiled checkpoint may not write to what lies outside it
        mask.packed = positions, _version(positions), packed
    return packed


def parted_by(documents: Documents, mask: Mask, shape: tuple[int, int, int]) -> Tensor:
    """As ranges, what `mask` shows of each query's document but for its `hide`.

    `shape` has the layer's batch, queries and keys. The first layer finds them for all.
    """
    offsets = documents[:2]
    tracing = is_tracing(documents.offsets_q)
    state = [] if tracing else [*map(_version, offsets), *shape]
    if mask.parted is not None and not tracing:
        earlier, earlier_state, ranges = mask.parted
        if all(map(operator.is_, earlier[:2], offsets)) and earlier_state == state:
            return ranges
    if mask.hide is not None or mask.ranges is not None:
        _check_counts_padding(documents, shape[0] * shape[1])
    ranges = within(mask.ranges, documents.ranges(*shape, mask.window))
    if not tracing:
        mask.parted = documents, state, ranges
    return ranges


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def shared_by_layers(mask: Mask, positions: Tensor, layer: nn.Module) -> Mask:
    """Layers that get no mask each make their own. One for all saves each a wait for the device."""
    if is_tracing(positions):
        return mask
    state = (_version(positions), mask.shape, mask.window, mask.align, mask.device)
    made = _SHARED.setdefault(positions, {})
    shared, layers = made.get(state, (mask, set()))
    if id(layer) in layers:  # a new pass, and not every write to `positions` moves its version
        made.clear()
        shared, layers = mask, set()
    made[state] = shared, layers | {id(layer)}
    return shared
