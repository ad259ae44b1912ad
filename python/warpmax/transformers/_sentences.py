"""sentence-transformers' unpadding, which it otherwise keeps for flash attention."""

import functools
import sys
from typing import Any
from unittest import mock

from transformers import modeling_flash_attention_utils

from .._attention import attention_varlen

_FILE = "sentence_transformers.base.modules.transformer"
_METHODS = ("_can_flatten_inputs", "_should_flatten_inputs", "_is_flash_attention_requested")
_LOAD_FLASH = modeling_flash_attention_utils.lazy_import_flash_attention
# Tested to give the same embeddings unpadded, with no mask over all the batch's tokens. In other
# models a convolution or a recurrence may mix the sentences.
_UNPADDED_BY_DEFAULT = (
    "bert",
    "distilbert",
    "llama",
    "mistral",
    "modernbert",
    "qwen2",
    "qwen3",
    "roberta",
    "xlm_roberta",
)


def allow_unpadding() -> None:
    """Does nothing unless the library is imported, and has the methods that this builds on."""
    module_class = getattr(sys.modules.get(_FILE), "Transformer", None)
    if module_class is not None and all(hasattr(module_class, name) for name in _METHODS):
        _extend(module_class)


@functools.cache
def _extend(module_class: Any) -> None:
    can_flatten = module_class._can_flatten_inputs
    should_flatten = module_class._should_flatten_inputs

    @functools.wraps(can_flatten)
    def can(self: Any) -> bool:
        if not _is_on_warpmax(self) or not (self.unpad_inputs or _is_tested(self.model)):
            return can_flatten(self)
        # Only for this method. Elsewhere the library refuses what flash attention cannot do.
        with (
            mock.patch.object(self, "_is_flash_attention_requested", return_value=True),
            mock.patch.object(modeling_flash_attention_utils, "lazy_import_flash_attention", _load),
        ):
            return can_flatten(self)

    @functools.wraps(should_flatten)
    def should(self: Any, *arguments: Any, **keywords: Any) -> bool:
        """A model that has since moved to "sdpa" would let its sentences see each other."""
        takes_offsets = _is_on_warpmax(self) or self._is_flash_attention_requested()
        return takes_offsets and should_flatten(self, *arguments, **keywords)

    module_class._can_flatten_inputs, module_class._should_flatten_inputs = can, should


def _is_on_warpmax(module: Any) -> bool:
    return getattr(module.config, "_attn_implementation", None) == "warpmax"


def _is_tested(model: Any) -> bool:
    """By its file, since a model's own code may reuse a `model_type`."""
    files = tuple(f"transformers.models.{name}." for name in _UNPADDED_BY_DEFAULT)
    return type(model).__module__.startswith(files)


def _load(implementation: str | None, *arguments: Any, **keywords: Any) -> Any:
    """transformers would look for "warpmax" on the Hub. Other threads may ask for others."""
    if implementation != "warpmax":
        return _LOAD_FLASH(implementation, *arguments, **keywords)
    return (None, attention_varlen), None  # the library only asks whether there is a second
