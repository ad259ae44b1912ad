"""Attention's derivatives. The extension gives the usual gradients, and `attention_op` all else.

Each derivative of that op is a sum of further calls of it. The backward op is differentiated as a
function of attention's inputs alone, and not through the rounded `out` and `lse` that it reads.
"""

from collections.abc import Sequence

from torch import Tensor

from .._ops.attention import AND_MAXIMA, ATTENTION, BACKWARD
from .._ops.op import Results
from .._ops.options import Arguments
from . import autograd, one_pass
from .attention_op import DERIVATIVE, Derivative, sink_per_row, stacked, unstacked
from .names import (
    DIRECTIONS,
    GRADS,
    INPUT_OF_GRADIENT,
    INPUTS,
    OUTPUTS,
    Tensors,
    among,
    with_prefix,
)

_FIRST = ATTENTION.native.derivative


def _summed(parts: Sequence[Tensors]) -> Tensors:
    sums: dict[str, Tensor] = {}
    for part in parts:
        sums |= {name: sums[name] + t if name in sums else t for name, t in part.items()}
    return sums


def _names(wanted: Sequence[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in wanted if name.startswith(prefix)]


def sum_per_head(rows: Tensor) -> Tensor:
    return rows.sum([dim for dim in range(rows.dim()) if dim != rows.dim() - 2])


def _sink_per_head(gradients: Tensors) -> Tensors:
    if "sink" not in gradients:
        return gradients
    return gradients | {"sink": sum_per_head(gradients["sink"])}


class _OfDerivative:
    results = DERIVATIVE.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        """The gradients of its outputs are new `grads`, and those of its gradients a direction."""
        point, own_grads, directions = Derivative.of(kept)
        new_grads, new_direction = among(grads, OUTPUTS), among(grads, INPUTS)

        def through_both(
            directions: list[Tensors], inputs: list[str], outputs: list[str]
        ) -> Tensors:
            further = Derivative(point, own_grads, [*directions, new_direction])
            reweighted = Derivative(point, new_grads, directions)
            return _summed([further.find([*inputs, *outputs]), reweighted.find(inputs)])

        inputs = [name for name in wanted if name in INPUTS]
        found = through_both(list(directions), inputs, _names(wanted, GRADS))
        of_directions = [
            through_both([*directions[:i], *directions[i + 1 :]], _names(wanted, DIRECTIONS), [])
            for i in range(len(directions))
        ]
        of_grads = with_prefix(GRADS, among(found, OUTPUTS))
        return among(found, INPUTS) | of_grads | stacked(of_directions)

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        """It is linear in `grads` and in each direction."""
        point, grads, directions = Derivative.of(arguments)
        stepped = [[*directions, among(tangents, INPUTS)]]
        for index, tangent in enumerate(unstacked(tangents)):
            stepped.append([*directions[:index], tangent, *directions[index + 1 :]])
        reweighted = Derivative(point, among(tangents, OUTPUTS, GRADS), directions)
        parts = [Derivative(point, grads, each).find(list(results)) for each in stepped]
        return _summed([*parts, reweighted.find(list(among(results, INPUTS)))])


class _OfAttention:
    results = OUTPUTS

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return _FIRST.keep(arguments, results)

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        parts = [_FIRST.gradients(kept, grads, wanted)] if among(grads, _FIRST.results) else []
        if "probs" in grads or "alibi_slopes" in wanted:
            point = Derivative.of(sink_per_row(kept, kept["q"])).point
            of_probs = Derivative(point, among(grads, ["probs"]), []).find(wanted)
            slopes = [name for name in wanted if name == "alibi_slopes"]
            of_others = Derivative(point, among(grads, _FIRST.results), []).find(slopes)
            parts += [_sink_per_head(of_probs), of_others]
        return _summed(parts)

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        q = arguments["q"]
        direction = among(sink_per_row(tangents, q), INPUTS)
        derivative = Derivative(sink_per_row(arguments, q), {}, [direction])
        return derivative.find(list(among(results, OUTPUTS)))


class _OfBackward:
    results = BACKWARD.results

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return {name: value for name, value in arguments.items() if name not in OUTPUTS}

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        renamed = {INPUT_OF_GRADIENT[name]: grad for name, grad in grads.items()}
        found = _OfDerivative().gradients(sink_per_row(kept, kept["q"]), renamed, wanted)
        return _sink_per_head(found)

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        q, renamed = arguments["q"], {INPUT_OF_GRADIENT[name]: t for name, t in results.items()}
        found = _OfDerivative().tangents(
            sink_per_row(arguments, q), renamed, sink_per_row(tangents, q)
        )
        return {name: found[of] for name, of in INPUT_OF_GRADIENT.items() if of in found}


autograd.register(ATTENTION, _OfAttention(), one_pass.with_tangents)
autograd.register(AND_MAXIMA, _OfAttention())
autograd.register(BACKWARD, _OfBackward())
autograd.register(DERIVATIVE, _OfDerivative())
