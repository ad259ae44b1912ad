"""The mask function: turns transformers' description of a mask into a `Mask`, once per forward."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._arguments import Align, Window
from .._sdpa import hidden_by
from ._causal_flag import flag_counts_in_model
from ._mask import Mask
from ._overlays import ALL_OF, as_ranges
from ._packing import documents_of

MaskFunction = Callable[..., Any]

# The code of the closures that ALL_OF may hold.
_RECENT = masking_utils.sliding_window_overlay(1).__code__
_NEARBY = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # not in 5.17
_BY_POSITION = _remap and _remap(None, None).__code__


class _Rule(NamedTuple):
    left: int | None = None
    right: int | None = None
    document_ids: Tensor | None = None
    positions: Tensor | None = None  # the bounds count in these, and not in tokens


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: Any = None,
    **_: Any,
) -> Mask | None:
    """Query `i` is token `q_offset + i`, and key `j` is token `kv_offset + j`."""
    if isinstance(attention_mask, Mask):
        return attention_mask  # `generate` made it in advance
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)

    rule = _recognised(mask_function)
    if rule and rule.right == 0 and q_length == 1 and not allow_is_causal_skip:
        rule = None  # decoding that may be compiled: one row is small, and alike in every step
    if rule and rule.positions is not None and rule.document_ids is None:
        rule = None  # only within a document do positions count as tokens do
    band = rule and _band(rule, q_offset, kv_offset, q_length, kv_length)
    causal = rule.right == 0 if rule else allow_is_causal_skip
    if causal:
        could_hold_documents = batch_size == 1 or attention_mask is None
    else:
        could_hold_documents = batch_size == 1 and q_length == kv_length
    may_be_packed = could_hold_documents and _is_fresh(shape, q_offset, kv_offset, attention_mask)
    if rule and band:
        if rule.document_ids is None:
            hide = _padding(attention_mask, kv_offset, kv_length)
            may_skip = allow_is_bidirectional_skip and hide is None and band[0] == (None, None)
            if may_skip and not flag_counts_in_model(type(config)):
                return None  # as for "eager", and some models count on it
            mask = Mask(shape, dtype, device, *band, hide)
            mask.may_be_packed = may_be_packed
            return mask
        if attention_mask is None and q_length == kv_length and not is_tracing(rule.document_ids):
            return Mask(shape, dtype, device, *band, documents=documents_of(rule.document_ids))

    description: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "use_vmap": use_vmap,
        "device": device,
    }
    if (ranges := as_ranges(description)) is not None:
        hide = _padding(attention_mask, kv_offset, kv_length)
    else:
        description |= {"attention_mask": attention_mask, "allow_is_causal_skip": False}
        hide = hidden_by(masking_utils.sdpa_mask(**description))
    mask = Mask(shape, dtype, device, hide=hide, ranges=ranges)
    mask.may_be_packed = may_be_packed
    return mask


def _is_fresh(
    shape: tuple[int, int, int, int], q_offset: int | Tensor, kv_offset: int, keep: Tensor | None
) -> bool | Tensor:
    """Whether there are several queries, with no padding among them and no cached token before."""
    _, _, queries, keys = shape
    if queries == 1 or keys < queries or kv_offset != 0:
        return False
    if not isinstance(q_offset, Tensor) and q_offset != 0:
        return False
    is_first = q_offset == 0 if isinstance(q_offset, Tensor) else True
    return is_first if keep is None else keep[:, :queries].all() & is_first


def _recognised(function: Any) -> _Rule | None:
    """None for what is more than a band and documents, such as chunks or a model's own overlay."""
    if function is masking_utils.causal_mask_function:
        return _Rule(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return _Rule()
    if torch.compiler.is_compiling():
        return None  # it cannot look into a closure
    code = getattr(function, "__code__", None)
    if code is not None and code is _BY_POSITION:
        names = inspect.getclosurevars(function).nonlocals
        rule = _recognised(names["mask_function"])
        if rule is None or rule.document_ids is not None or rule.positions is not None:
            return None
        return rule._replace(positions=names["position_ids"])
    if code not in (ALL_OF, _RECENT, _NEARBY, _SAME_DOCUMENT):
        return None
    captured = function.__closure__[0].cell_contents
    if code is _RECENT:
        return _Rule(left=captured - 1)
    if code is _NEARBY:
        return _Rule(left=captured, right=captured)
    if code is _SAME_DOCUMENT:
        return _Rule(document_ids=captured)

    fields: dict[str, Any] = {}
    for part in captured:
        if (rule := _recognised(part)) is None:
            return None
        own = {name: value for name, value in rule._asdict().items() if value is not None}
        if own.keys() & fields.keys():
            return None
        fields |= own
    return _Rule(**fields)


def _band(
    rule: _Rule, q_offset: int | Tensor, kv_offset: int, queries: int, keys: int
) -> tuple[Window, Align] | None:
    """The rule's bounds as `attention` takes them, if it can."""
    left, right = rule.left, rule.right
    if left is None and right is None:
        return (None, None), "bottom_right"
    if isinstance(q_offset, Tensor):  # a static cache counts on the device
        if is_tracing(q_offset):
            return None
        q_offset = int(q_offset)
    # A static cache has empty slots after the last query's key.
    shift = q_offset - kv_offset
    align: Align = "bottom_right"
    if shift != keys - queries:
        align = "top_left"
        left = None if left is None else left - shift
        right = None if right is None else right + shift
    return None if min(left or 0, right or 0) < 0 else ((left, right), align)


def _padding(keep: Tensor | None, kv_offset: int, keys: int) -> Tensor | None:
    if keep is None:
        return None
    keep = masking_utils.prepare_padding_mask(keep, keys, kv_offset)
    assert keep is not None
    keep = keep[:, kv_offset : kv_offset + keys]
    if not is_tracing(keep) and keep.all():
        return None  # worth one wait for the device: every layer takes the plainest kernel
    return keep.logical_not()[:, None, None, :]
