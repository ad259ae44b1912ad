"""The verdict on one model type."""

import contextlib
import itertools
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from .cases import TOLERANCE, cases, difference
from .configs import small_configs
from .explanations import differs_only_by_rounding, eager_with_sdpa_masks
from .models import attention_layers, build_on_eager, build_on_warpmax, model_classes

MEANINGS = {
    "right": "gives eager's results, and a planted wrong mask shows",
    "as sdpa": "differs from eager only where eager misreads or lacks a mask, and follows sdpa",
    "refused": "raises an error that says what warpmax does not serve",
    "by name": "picks its attention class by name, and transformers raises KeyError",
    "unreached": "gives eager's results, and never calls warpmax",
    "unproven": "gives eager's results, but a planted wrong mask does not show",
    "no model": "is a configuration with no public model of its own, mostly a part of another",
    "unbuilt": "could not be built small and run on eager",
    "crashed": "raises an error that does not say why",
    "wrong": "gives other results than eager, with no error",
}


class Verdict(NamedTuple):
    kind: str
    detail: str


@torch.no_grad()
def judge(model_type):
    if not model_classes(model_type):
        return Verdict("no model", "")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            config, eager, parts = _on_eager(model_type)
        except Exception as error:
            return Verdict("unbuilt", _told(error))
        try:
            kind, detail = _compare(build_on_warpmax(eager, config), eager, parts)
        except Exception as error:
            return Verdict(_kind_of(error), _told(error))
    reads_mask = any("reads its attention mask" in str(warning.message) for warning in caught)
    return Verdict(kind, f"{detail}; reads its mask" if reads_mask else detail)


def _on_eager(model_type):
    """The first small model that runs, whole or tower by tower; failing that, in part."""
    errors, partial = [], None
    for model_class, make_config in itertools.product(
        model_classes(model_type), small_configs(model_type)
    ):
        try:
            config = make_config()
            eager = build_on_eager(model_class, config)
            parts, unreached = _parts(eager)
        except Exception as error:
            errors.append(error.with_traceback(None))
            continue
        if "" in parts or not unreached:
            return config, eager, parts
        partial = partial or (config, eager, parts)
    if partial:
        return partial
    raise errors[0]


def _parts(eager):
    """Cases by submodule: the whole model, and each tower that its inputs did not reach."""
    parts, errors, unreached = {}, [], attention_layers(eager)
    for layer in unreached:
        layer.register_forward_hook(lambda layer, *_: ran.add(layer))
    for name, part in eager.named_modules():
        is_model = isinstance(part, transformers.PreTrainedModel)
        if part is eager or (is_model and unreached & set(part.modules())):
            try:
                ran = set()
                found = cases(part)
                ran = set()  # failed guesses may have reached layers too
                found[0].run(part)
            except Exception as error:
                errors.append(error)
            else:
                parts[name], unreached = found, unreached - ran
    if not parts:
        raise errors[0]
    return parts, unreached


def _compare(ours, eager, parts):
    attention, reached = transformers.AttentionInterface()["warpmax"], set()
    names, wrong, as_sdpa = [], [], []

    def counting(layer, *arguments, **keywords):
        reached.add(layer)
        return attention(layer, *arguments, **keywords)

    for part, case in ((part, case) for part, found in parts.items() for case in found):
        names.append(f"{part} {case.name}".strip())
        with attention_replaced_by(counting):
            got = case.run(ours.get_submodule(part))
        if (error := difference(got, case.want)) <= TOLERANCE:
            continue
        kind = _explained(case, ours.get_submodule(part), eager.get_submodule(part))
        if kind == "right":
            names[-1] += " (layer by layer)"
        else:
            (as_sdpa if kind == "as sdpa" else wrong).append(f"{names[-1]} by {error:.1e}")
    if wrong or as_sdpa:
        return Verdict("wrong" if wrong else "as sdpa", ", ".join(wrong or as_sdpa))
    if not reached:
        return Verdict("unreached", ", ".join(names))
    layers = len(attention_layers(ours) | reached)
    detail = f"{len(reached)} of {layers} layers: {', '.join(names)}"
    return Verdict("right" if _shows_a_wrong_mask(ours, parts) else "unproven", detail)


def _explained(case, ours, eager):
    if case.name == "packed":
        return "wrong"  # agreeing with eager is no excuse here
    if differs_only_by_rounding(case, ours, eager):
        return "right"
    with eager_with_sdpa_masks():
        return "as sdpa" if differs_only_by_rounding(case, ours, eager) else "wrong"


def _shows_a_wrong_mask(ours, parts):
    attention = transformers.AttentionInterface()["warpmax"]

    def half_hidden(layer, query, key, *arguments, **keywords):
        bias = torch.zeros(1, 1, 1, key.shape[2])
        bias[..., 1::2] = -torch.inf
        given = keywords.pop("position_bias", None)
        bias = bias if given is None else bias + given
        return attention(layer, query, key, *arguments, position_bias=bias, **keywords)

    with attention_replaced_by(half_hidden):
        return any(
            difference(found[0].run(ours.get_submodule(part)), found[0].want) > 10 * TOLERANCE
            for part, found in parts.items()
        )


@contextlib.contextmanager
def attention_replaced_by(function):
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, warpmax=function):
        yield


def _kind_of(error):
    if isinstance(error, KeyError) and error.args == ("warpmax",):
        return "by name"
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    ours = any("/warpmax/transformers/" in file for file in files)
    says_why = isinstance(error, ValueError | TypeError) and (ours or "warpmax" in str(error))
    return "refused" if says_why else "crashed"


def _told(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
