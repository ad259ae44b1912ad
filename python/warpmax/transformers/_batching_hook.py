"""Lets continuous batching run on warpmax.

transformers has no registry for it, and tells by an implementation's name what it can do. So a
model on "warpmax" has another name while its manager runs, and the two questions that choose
CUDA graphs and block tables get our answers for that name. Other models pass through untouched.
"""

import functools
from typing import Any

from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from ._paged import paged_attention_forward

_NAME = "warpmax_paged"  # it has no mask function, so models make no masks
_PAGE_MULTIPLE = 16


@functools.cache
def install() -> None:
    AttentionInterface.register(_NAME, paged_attention_forward)
    _switch_by_name()
    _need_no_mask()
    _take_block_tables()


def _switch_by_name() -> None:
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switched(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        name = model.config._attn_implementation
        if name == "warpmax":
            model.set_attn_implementation(_NAME)
            manager._original_attn_impl = name  # which it restores when it stops
        elif name != _NAME:
            switch(manager, model, *arguments, **keywords)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switched


def _need_no_mask() -> None:
    is_flash = initialization.is_flash_attention_requested

    @functools.wraps(is_flash)
    def is_like_flash(config: Any, **version: Any) -> bool:
        return is_flash(config, **version) or (config._attn_implementation == _NAME and not version)

    initialization.is_flash_attention_requested = is_like_flash


def _take_block_tables() -> None:
    name = "ensure_block_table_is_available"
    if not hasattr(initialization, name):
        name = "ensure_decode_fast_path_is_available"  # in 5.17
    turn_off_unless_flash = getattr(initialization, name)

    @functools.wraps(turn_off_unless_flash)
    def ensured(config: Any, batching: Any, *arguments: Any, **keywords: Any) -> None:
        if config._attn_implementation != _NAME or not _has_pages_for_us(config, batching):
            turn_off_unless_flash(config, batching, *arguments, **keywords)

    setattr(initialization, name, ensured)


def _has_pages_for_us(config: Any, batching: Any) -> bool:
    allocators = getattr(initialization, "ATTN_TYPE_TO_ALLOCATOR", None)
    if allocators is None:  # in 5.17, whose cache itself turns the table off for other layers
        return batching.block_size % _PAGE_MULTIPLE == 0
    kinds = initialization.group_layers_by_attn_type(config)
    has_tables = all(allocators[kind].supports_block_table for kind in kinds)
    return has_tables and batching.page_size % _PAGE_MULTIPLE == 0
