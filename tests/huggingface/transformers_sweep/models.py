"""Building a model, with weights large enough that a wrong mask shows."""

import copy
import functools
import importlib
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 150_000_000


def model_classes(model_type):
    """`AutoModel`'s class, or else those of the model's file that take this configuration."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    file = config_class.__module__.replace(".configuration_", ".modeling_")
    try:
        members = vars(importlib.import_module(file)).values()
    except ImportError:
        members = []
    own = [
        member
        for member in members
        if inspect.isclass(member)
        and issubclass(member, transformers.PreTrainedModel)
        and hasattr(transformers, member.__name__)
        and member.config_class is config_class
        and member.forward is not torch.nn.Module.forward
    ]
    names = modeling_auto.MODEL_MAPPING_NAMES.get(model_type, ())
    names = [names] if isinstance(names, str) else names
    automatic = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    return automatic[:1] or own[-1:]


def build_on_eager(model_class, config):
    with torch.device("meta"):
        size = _construct(model_class, config, "eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    model = _construct(model_class, config, "eager").float().eval()
    _enlarge_weights(model)
    return model


def build_on_warpmax(eager, config):
    model = _construct(type(eager), config, "warpmax").float().eval()
    model.load_state_dict(eager.state_dict())
    return model


def _construct(model_class, config, attention):
    torch.manual_seed(0)
    return model_class._from_config(
        copy.deepcopy(config),
        attn_implementation=attention,
        experts_implementation="eager",
        dtype=torch.float32,
    )


@torch.no_grad()
def _enlarge_weights(model):
    """Scores of variance about 1, and no gate or layer scale that shuts attention out."""
    torch.manual_seed(0)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if isinstance(module, torch.nn.Embedding):
                parameter.normal_(std=0.5)
            elif parameter.squeeze().dim() > 1:
                inputs = parameter[0].numel() if "Conv" in type(module).__name__ else 0
                parameter.normal_(std=(inputs or parameter.shape[-1]) ** -0.5)
            elif parameter.abs().max() < 0.2 or not parameter.isfinite().all():
                parameter.normal_(std=0.2)


def attention_layers(model):
    """The modules that look their attention function up by name."""
    return {module for module in model.modules() if _looks_attention_up(type(module))}


@functools.cache
def _looks_attention_up(layer_class):
    code = getattr(inspect.unwrap(layer_class.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
