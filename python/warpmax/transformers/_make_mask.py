"""The mask function: turns transformers' description of a mask into a `Mask`, once per forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._arguments import Align, Window
from .._sdpa import hidden_by
from ._mask import Documents, Mask

MaskFunction = Callable[..., Any]

# transformers composes masks from closures, and all that one factory makes share their code.
_ALL_OF = masking_utils.and_masks().__code__
_RECENT = masking_utils.sliding_window_overlay(1).__code__
_NEARBY = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


class _Rule(NamedTuple):
    left: int | None = None
    right: int | None = None
    document_ids: Tensor | None = None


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
    **_: Any,
) -> Mask | None:
    """Query `i` is token `q_offset + i`, and key `j` is token `kv_offset + j`."""
    if isinstance(attention_mask, Mask):
        return attention_mask  # `generate` made it in advance
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)

    rule = _recognised(mask_function)
    if rule and rule.right == 0 and q_length == 1 and not allow_is_causal_skip:
        rule = None  # decoding that may be compiled: one row is small, and alike in every step
    band = rule and _band(rule, q_offset, kv_offset, q_length, kv_length)
    if rule and band:
        if rule.document_ids is None:
            hide = _padding(attention_mask, kv_offset, kv_length)
            if allow_is_bidirectional_skip and hide is None and band[0] == (None, None):
                return None
            mask = Mask(shape, dtype, device, *band, hide)
            mask.may_be_packed = (
                attention_mask is None and rule.right == 0 and q_length == kv_length
            )
            return mask
        if attention_mask is None and q_length == kv_length and not is_tracing(rule.document_ids):
            return Mask(shape, dtype, device, *band, documents=_documents(rule.document_ids))

    keep = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return Mask(shape, dtype, device, hide=hidden_by(keep))


def packed_by(positions: Tensor, mask: Mask) -> Mask:
    """`mask`, with a new document wherever `positions` is 0.

    gpt-oss and others show their positions to each layer, and not to the mask function.
    """
    if mask.packed is not None:
        return mask.packed
    batch, _, tokens, _ = mask.shape
    if positions.shape not in ((1, tokens), (batch, tokens)):
        return mask
    ids = (positions == 0).cumsum(1).expand(batch, -1)
    packed = Mask(mask.shape, mask.dtype, mask.device, mask.window)
    if is_tracing(ids):
        packed.hide = ids[:, None, :, None] != ids[:, None, None, :]
        return packed
    if not torch.equal(ids[:, 0], ids[:, -1]):
        packed.documents = _documents(ids)
    mask.packed = packed
    return packed


def _recognised(function: Any) -> _Rule | None:
    """None for what only a matrix can hold, such as chunks or a model's own overlay."""
    if function is masking_utils.causal_mask_function:
        return _Rule(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return _Rule()
    if torch.compiler.is_compiling():
        return None  # it cannot look into a closure
    code = getattr(function, "__code__", None)
    if code not in (_ALL_OF, _RECENT, _NEARBY, _SAME_DOCUMENT):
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


def _documents(ids: Tensor) -> Documents:
    starts = torch.ones_like(ids, dtype=torch.bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
    longest = int(offsets.diff().max())
    return Documents(offsets, offsets, longest, longest)
