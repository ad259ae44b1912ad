"""Whether a layer that gets no mask follows its `is_causal`.

"eager" then hides nothing, and "sdpa" follows the flag. Programs that run a decoder's layers by
themselves count on the flag, but some encoders (BridgeTower, LightGlue) set it by mistake. So it
counts unless the layer belongs to a model of transformers' own that cannot generate.
"""

import sys
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig

from ._layer_source import REGISTRY, methods_that_look_attention_up


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def flag_counts_in_layer(layer_class: type) -> bool:
    files = [method.__globals__ for method in methods_that_look_attention_up(layer_class)]
    return not files or any(_flag_counts(file) for file in files)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def flag_counts_in_model(config_class: type) -> bool:
    """If so, None cannot stand for a mask that hides nothing."""
    for base in set(config_class.__mro__) - set(PreTrainedConfig.__mro__):
        file = sys.modules.get(base.__module__.replace("configuration_", "modeling_"))
        if file is not None and REGISTRY in vars(file) and _flag_counts(vars(file)):
            return True
    return False


def _flag_counts(file: dict[str, Any]) -> bool:
    is_transformers_own = file.get("__name__", "").startswith("transformers.models.")
    return not is_transformers_own or file.get("GenerationMixin") is GenerationMixin
