"""The calls that a model is put through, and how their results are compared."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from . import inputs as guessed
from .flash import on_flash_attention_2
from .models import attention_layers

TOLERANCE = 1e-3  # of a tensor's largest value; rounding gives about 1e-5, and a wrong mask 1e-1


class Case(NamedTuple):
    name: str
    run: Callable  # from a model to a list of tensors
    want: list


def cases(eager):
    """The cases that run on "eager". Raises if even the plain one does not."""
    inputs, want = _first_that_runs(eager, guessed.guesses(eager), _call)
    found = [Case("plain", lambda model: _call(model, inputs), want)]
    tokens = inputs.get("input_ids")
    others = {
        "one row": ([{name: x[: len(x) // 2] for name, x in inputs.items()}], _call),
        "right padding": (guessed.padded(eager, inputs, "right"), _call_for_unpadded),
        "left padding": (guessed.padded(eager, inputs, "left"), _call_for_unpadded),
    }
    if tokens is not None:
        text = {"input_ids": tokens[:, -guessed.TOKENS :].clamp_max(19)}
        others["cache"] = [text], _call_in_two_pieces
        with contextlib.suppress(Exception):
            found.append(_packed(eager, text["input_ids"][:1]))
    for name, (candidates, call) in others.items():
        with contextlib.suppress(Exception):
            chosen, want = _first_that_runs(eager, candidates, call)
            found.append(Case(name, lambda model, c=call, i=chosen: c(model, i), want))
    return found


def _first_that_runs(model, candidates, call):
    errors = []
    for inputs in candidates:
        try:
            want = call(model, inputs)
            if not want or any(tensor.isnan().any() for tensor in want):
                raise ArithmeticError("no result, or NaN")
        except Exception as error:
            errors.append(error.with_traceback(None))
        else:
            return inputs, want
    raise errors[0] if errors else LookupError("no guess at its inputs")


def _packed(eager, tokens):
    """Two documents by `position_ids` alone, which "flash_attention_2" parts in some models."""
    positions = torch.cat([torch.arange(6), torch.arange(tokens.shape[1] - 6)])[None]
    plain, packed = {"input_ids": tokens}, {"input_ids": tokens, "position_ids": positions}
    if eager.config.is_encoder_decoder or not eager._supports_flash_attn:
        raise LookupError("flash_attention_2 gives positions no meaning here")
    with on_flash_attention_2(eager) as varlen:
        flash_plain = _call(eager, plain)
        varlen.reset_mock()
        flash_packed = _call(eager, packed)
    if difference(flash_plain, _call(eager, plain)) > TOLERANCE:
        raise ArithmeticError("flash_attention_2 is itself wrong here")
    want = flash_packed if varlen.called else _call(eager, packed)
    return Case("packed", lambda model: _call(model, packed), want)


def _call(model, inputs):
    """The model's results, and each attention layer's: later layers may wash a fault out."""
    results = []

    def record(layer, arguments, output):
        results.extend(tensor.clone() for tensor in itertools.islice(_tensors(output), 1))

    with contextlib.ExitStack() as stack:
        for layer in attention_layers(model):
            stack.enter_context(layer.register_forward_hook(record))
        torch.manual_seed(0)
        output = model(**copy.deepcopy(inputs))
    return [*results, *_tensors(output)]


def _call_for_unpadded(model, inputs):
    """What a padded position holds is no part of the promise."""
    masks = {m.shape: m.bool() for name, m in inputs.items() if name.endswith("attention_mask")}
    return [
        result[masks[result.shape[:2]]] if result.shape[:2] in masks else result
        for result in _call(model, inputs)
    ]


def _call_in_two_pieces(model, inputs):
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, results = None, []
    for piece in inputs["input_ids"].split([8, 4, 1], 1):
        output = model(input_ids=piece, use_cache=True, **{name: cache})
        cache = next(value for value in output.values() if hasattr(value, "get_seq_length"))
        results += _tensors(output)
    return results


def _tensors(output):
    if isinstance(output, torch.Tensor):
        if output.is_floating_point() and output.numel():
            yield output
    elif isinstance(output, Mapping | list | tuple):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        for name, value in items:
            if "attentions" not in str(name):
                yield from _tensors(value)


def difference(got, want):
    """The largest, each measured by its tensor's largest value."""
    if [t.shape for t in got] != [t.shape for t in want]:
        return float("inf")
    worst = 0.0
    for ours, theirs in zip(got, want, strict=True):
        size = theirs.where(theirs.abs() < 1e30, 0).abs().max().clamp_min(1e-30)
        error = (ours - theirs).where(ours != theirs, 0).abs().nan_to_num(torch.inf).max()
        worst = max(worst, (error / size).item())
    return worst
