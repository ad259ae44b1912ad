"""The two ways in which a model can differ from "eager" though its attention is right."""

import contextlib
from unittest import mock

import torch
import transformers

from .cases import TOLERANCE, difference
from .exceptions import FORGET_THEIR_MASK
from .models import attention_layers

ROUNDING = 1e-4


def eager_with_sdpa_masks():
    """A bool mask hides, a row that sees no key gets zeros, and a decoder is causal, as on "sdpa".

    "eager" adds True as 1, and gives such a row the mean of all values, later tokens' too.
    """

    def get_interface(registry, name, eager_attention):
        def attention(layer, query, key, value, attention_mask, *others, **keywords):
            mask = attention_mask
            if mask is None and type(layer).__name__.startswith(FORGET_THEIR_MASK):
                mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
                mask = mask.tril() if query.shape[2] > 1 else mask
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0, torch.finfo(query.dtype).min)
            out, maps = eager_attention(layer, query, key, value, mask, *others, **keywords)
            if mask is not None:
                out = out.masked_fill((mask < -1e30).all(-1).mT[..., None], 0)
            return out, maps

        return attention if name == "eager" else look_up(registry, name, eager_attention)

    look_up = transformers.AttentionInterface.get_interface
    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


def differs_only_by_rounding(case, ours, eager):
    """A top-k among near ties, or a chaotic random model, blows rounding up.

    So each layer's result is set to eager's wherever it is within rounding of it.
    """
    recorded = []

    def record(states):
        recorded.append(states.clone())
        return states

    def snap(states):
        want = recorded.pop(0)
        return torch.where((states - want).abs() <= ROUNDING * want.abs().max(), want, states)

    with _mapping_layer_results(eager, record):
        want = case.run(eager)
    with _mapping_layer_results(ours, snap):
        return difference(case.run(ours), want) <= TOLERANCE


@contextlib.contextmanager
def _mapping_layer_results(model, function):
    def hook(layer, arguments, output):
        return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)

    with contextlib.ExitStack() as stack:
        for layer in attention_layers(model):
            stack.enter_context(layer.register_forward_hook(hook))
        yield
