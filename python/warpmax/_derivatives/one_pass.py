"""Forward mode by the kernel that gives attention's results and their tangents in one pass.

They get a node each, as if two ops had made them. So a backward pass from the results alone
neither keeps the tangents' graph alive nor runs it.
"""

import torch
from torch.autograd import forward_ad

from .._ops.attention import AND_TANGENTS, ATTENTION
from .._ops.op import Results
from .._ops.options import Arguments
from . import autograd, by_kernels
from .attention_op import DERIVATIVE, Derivative, sink_per_row
from .by_kernels import RESULTS
from .names import INPUTS, TANGENTS, Tensors, among, with_prefix


def _along(point: Arguments, direction: Tensors) -> Derivative:
    return Derivative(sink_per_row(point, point["q"]), {}, [direction])


def _find(point: Arguments, direction: Tensors) -> tuple[Results, Results]:
    """The results, which have no node yet, and the tangents, which have theirs."""
    with torch._C._AutoDispatchBelowAutograd():
        found = AND_TANGENTS.dispatch(point | with_prefix(TANGENTS, direction))
    arguments = _along(point, direction).arguments(RESULTS)
    tangents = autograd.record(DERIVATIVE, arguments, among(found, RESULTS, TANGENTS))
    return among(found, ATTENTION.results), tangents


def with_tangents(arguments: Arguments) -> Results | None:
    """Attention's results, if its inputs have tangents that the kernel takes."""
    if arguments.get("wants_probs") or arguments.get("batch_invariant"):
        return None
    duals = {n: forward_ad.unpack_dual(t, level=0) for n, t in among(arguments, INPUTS).items()}
    direction = {name: dual.tangent for name, dual in duals.items() if dual.tangent is not None}
    if not direction or not by_kernels.serve(arguments, {}, [direction], RESULTS):
        return None
    # `torch.autograd.functional`'s own vmap would map the results along with their tangents.
    if any(map(torch._C._functorch.is_legacy_batchedtensor, direction.values())):
        return None
    primals = {name: dual.primal for name, dual in duals.items()}
    return autograd.record(ATTENTION, arguments, *_find(arguments | primals, direction))


def _parted(arguments: Arguments) -> tuple[Arguments, Tensors]:
    assert "grad_out" not in arguments, "only attention_derivative may ask for the gradients"
    return among(arguments, list(ATTENTION.defaults)), among(arguments, INPUTS, TANGENTS)


def _at_an_outer_level(arguments: Arguments) -> Results:
    point, direction = _parted(arguments)
    results, tangents = _find(point, direction)
    return autograd.record(ATTENTION, point, results) | with_prefix(TANGENTS, tangents)


def _in_two_passes(arguments: Arguments) -> Results:
    """For vmap, which may map the tangents and not the results."""
    point, direction = _parted(arguments)
    return ATTENTION.dispatch(point) | with_prefix(TANGENTS, _along(point, direction).find(RESULTS))


autograd.register_twin(AND_TANGENTS, _at_an_outer_level, _in_two_passes)
