"""Refusing a layer whose attention has an input that warpmax would drop.

A layer passes on every keyword that its model was called with, and most mean nothing to
attention. The model's own code says which do.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._layer_source import OFFSET_KEYWORDS, Uses, uses_of
from ._paged import is_continuous_batch

# Read by `attention_forward` from `**others`, or already part of the mask.
_SERVED_KEYWORDS = {*OFFSET_KEYWORDS, "position_ids", "cache_position", "use_cache"}
# Read by `attention_forward`, or told by the shapes of q and k.
_SERVED_ATTRIBUTES = {"training", "sinks", "scaling", "head_dim", "num_key_value_groups"}
# These come from the caller, so no model's code shows them.
_PAGED_REQUESTS = dict.fromkeys(["cache", "block_table"], "paged cache outside continuous batching")
_CALLERS_REQUESTS = {"head_mask": "head mask", **_PAGED_REQUESTS}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_uses(layer_class: type) -> tuple[tuple[str, ...], ...]:
    return tuple(uses_of(layer_class))


def layer_uses(layer: nn.Module) -> Uses:
    return Uses(*_constant_uses(type(layer)))


def refuse_what_is_not_served(layer: nn.Module, uses: Uses, others: dict[str, Any]) -> None:
    """`others` holds the keywords that `attention_forward` does not name."""
    for name, value in others.items():
        if value is None or name in _SERVED_KEYWORDS:
            continue
        if name in _PAGED_REQUESTS and is_continuous_batch(others):
            continue
        if name in _CALLERS_REQUESTS:
            _refuse(layer, name, f"warpmax has no {_CALLERS_REQUESTS[name]}")
        if name in uses.keywords:
            _refuse(layer, name, "the model's eager attention reads it and warpmax does not")
        # Such as sparse attention's indices, which only "eager" and "sdpa" get as a mask.
        if name in uses.passed and isinstance(value, Tensor):
            _refuse(layer, name, "the layer passes it to attention and warpmax does not read it")
    for name in uses.attributes:
        if name not in _SERVED_ATTRIBUTES and getattr(layer, name, None) is not None:
            reason = "the model's eager attention reads it and warpmax does not"
            _refuse(layer, f"module.{name}", reason)


def _refuse(layer: nn.Module, name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"{name} got a value in {type(layer).__name__}; it takes None, as {reason}. "
        "Use another attn_implementation for this model"
    )
