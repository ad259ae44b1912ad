"""Lets continuous batching run on warpmax.

transformers has no registry for it, and tells by an implementation's name what it can do. So three
of its questions get our answers for our name: which implementation to switch to, whether it suits
CUDA graphs, and whether it takes block tables. Other models pass through untouched.
"""

import functools
from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from ._forward import attention_forward
from ._paged import is_continuous_batch

# In releases with no allocators, such as 5.17, only a name with no mask function makes no masks.
_ALLOCATORS = getattr(initialization, "ATTN_TYPE_TO_ALLOCATOR", None)
_NAME = "paged|warpmax" if _ALLOCATORS is None else "warpmax"
_PAGE_MULTIPLE = 16
# Of the model whose manager is being made, which a later question does not name.
_is_ours_on_a_gpu = ContextVar("is_ours_on_a_gpu", default=False)


@functools.cache
def install() -> None:
    if _NAME != "warpmax":
        AttentionInterface.register(_NAME, _attend_without_masks)
    _stay_on_warpmax()
    _use_cuda_graphs()
    _take_block_tables()


def _attend_without_masks(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if not is_continuous_batch(keywords):
        raise ValueError(
            f"{type(module).__name__} is on {_NAME!r}, which takes only the inputs of continuous "
            "batching. Stop its manager before you call the model"
        )
    return attention_forward(module, *arguments, **keywords)


def _stay_on_warpmax() -> None:
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switched(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        name = model.config._attn_implementation
        is_ours = name in ("warpmax", _NAME)
        _is_ours_on_a_gpu.set(is_ours and model.device.type == "cuda")
        if not is_ours:
            switch(manager, model, *arguments, **keywords)
        elif name != _NAME:
            model.set_attn_implementation(_NAME)
            manager._original_attn_impl = name  # which it restores when it stops

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switched


def _use_cuda_graphs() -> None:
    """Asynchronous batching stays off unless it is asked for. In 5.17 it clears its inputs on one
    stream and fills them on another, which on a busy GPU gives wrong tokens."""
    decide = initialization.decide_use_cuda_graphs

    @functools.wraps(decide)
    def decided(cb_config: Any, is_attn_mask_needed: bool, **keywords: Any) -> None:
        decide(cb_config, is_attn_mask_needed and not _is_ours_on_a_gpu.get(), **keywords)

    initialization.decide_use_cuda_graphs = decided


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
    if _ALLOCATORS is None:  # then the cache itself turns the table off for sliding windows
        return batching.block_size % _PAGE_MULTIPLE == 0
    kinds = initialization.group_layers_by_attn_type(config)
    has_tables = all(_ALLOCATORS[kind].supports_block_table for kind in kinds)
    return has_tables and batching.page_size % _PAGE_MULTIPLE == 0
