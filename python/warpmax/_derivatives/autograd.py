"""Carries a derivative through `torch.ops`, and so through `torch.compile` and `torch.func`.

A rule has `results`, the names of those that have a derivative; `keep(arguments, results)`, which
gives what the backward pass needs; `gradients(kept, grads, wanted)`; and for forward mode
`tangents(arguments, results, tangents)`. The usual gradients are the extension's, whose own node
carries them in ordinary eager calls.

`torch.library.register_autograd` would not do, since `torch.func` refuses the Function that it
makes. A single-level Function is what `torch.func` applies at each of its levels, as it does for
PyTorch's own ops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .._ops.extension import native
from .._ops.op import Results, Signature
from .._ops.options import Arguments

library = torch.library.Library("warpmax", "IMPL")

Twin = Callable[[Arguments], Results]


class Rule(Protocol):
    @property
    def results(self) -> Sequence[str]: ...

    def keep(self, arguments: Arguments, results: Results) -> Arguments: ...

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments: ...

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results: ...


@dataclass
class _Call:
    """A Function's first argument."""

    results: Callable[[Sequence[Any]], Any]  # from the op's arguments in order
    tangents: Results | None = None  # if they are known


_functions: dict[str, Any] = {}  # by their op's name


def is_transformed() -> bool:
    """Under `torch.func` or forward mode. Dynamo can trace this, and not the extension's own."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_differentiated() -> bool:
    """In a backward pass: whether its own derivative may be taken."""
    return torch.is_grad_enabled() or native.is_transformed()


def _parted(values: Arguments) -> tuple[Arguments, Arguments]:
    """The tensors, which autograd must save itself, and the others."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in values.items() if name not in tensors}


def _below_autograd(op: Signature, keys: Any, values: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.overload.redispatch(keys & torch._C._after_autograd_keyset, *values)


def _needs_derivative(values: Sequence[Any]) -> bool:
    reverse = torch.is_grad_enabled() and torch._C._any_requires_grad(*values)
    return reverse or native.in_forward_mode()


def register_twin(op: Signature, twin: Twin, under_vmap: Twin | None = None) -> None:
    """Where its derivative may be taken, and under vmap, the op gives way to differentiable ops."""
    by_position = op.by_position(twin)

    def kernel(keys: Any, *values: Any) -> Any:
        if _needs_derivative(values):
            return by_position(*values)
        return _below_autograd(op, keys, values)

    library.impl(op.overload, kernel, "Autograd", with_keyset=True)
    library.impl(op.overload, op.by_position(under_vmap or twin), "FuncTorchBatched")


def _apply(op: Signature, call: _Call, values: Sequence[Any]) -> Any:
    with enable_single_level_autograd_function():
        return _functions[op.name].apply(call, *values)


def record(
    op: Signature, arguments: Arguments, results: Results, tangents: Results | None = None
) -> Results:
    """Within an autograd kernel: gives the op's node to results that another op has found."""
    call = _Call(lambda _: tuple(map(results.get, op.results)), tangents)
    return op.named_results(_apply(op, call, op.in_order(arguments)))


def register(
    op: Signature, rule: Rule, with_tangents: Callable[[Arguments], Results | None] | None = None
) -> None:
    """In forward mode, `with_tangents` may take the call instead."""

    def forward(call: _Call, *values: Any) -> Any:
        return call.results(values)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        arguments, results = op.named(inputs[1:]), op.named_results(output)
        with torch._C._AutoDispatchBelowAutograd():
            tensors, ctx.others = _parted(rule.keep(arguments, results))
        ctx.tensor_names = list(tensors)
        ctx.save_for_backward(*tensors.values())
        if native.in_forward_mode():
            tensors, others = _parted(arguments)
            ctx.for_tangents = list(tensors), others, list(results)
            ctx.known_tangents = inputs[0].tangents
            ctx.save_for_forward(*tensors.values(), *results.values())
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for name, t in results.items() if name not in rule.results))

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        kept = ctx.others | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        needs = dict(zip(op.defaults, ctx.needs_input_grad[1:], strict=False))
        wanted = [name for name, is_needed in needs.items() if is_needed]
        found = rule.gradients(kept, op.named_results(grads), wanted)
        return None, *(found.get(name) if needs[name] else None for name in needs)

    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        tensor_names, others, result_names = ctx.for_tangents
        # A Function turns forward mode off here, and outer levels of `torch.func` would get zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = (
                forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors
            )
            arguments = others | dict(zip(tensor_names, primals, strict=False))
            results = dict(zip(result_names, primals, strict=True))
            found, ctx.known_tangents = ctx.known_tangents, None  # the node must not keep them
            found = found or rule.tangents(arguments, results, op.named(tangents))
            return tuple(
                found[name].to(results[name].dtype) if name in found and name in results else None
                for name in op.results
            )

    functions: list[Any] = [forward, setup_context, backward, jvp]
    methods: dict[str, Any] = {f.__name__: staticmethod(f) for f in functions}
    # Compiled autograd asks every Function for this.
    methods["_compiled_autograd_key"] = staticmethod(torch.autograd.Function._compiled_autograd_key)
    _functions[op.name] = type(f"warpmax_{op.name}", (_SingleLevelFunction,), methods)

    def kernel(keys: Any, *values: Any) -> Any:
        if not _needs_derivative(values):
            return _below_autograd(op, keys, values)
        reverse, tangents = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        may_be_dual = tangents and native.in_forward_mode()
        if may_be_dual and with_tangents and (found := with_tangents(op.named(values))):
            return tuple(map(found.get, op.results))

        def call(values: Sequence[Any]) -> Any:
            # A Function turns both off, and the outer levels of `torch.func` need them.
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(tangents):
                return _below_autograd(op, keys, values)

        return _apply(op, _Call(call), values)

    library.impl(op.overload, kernel, "Autograd", with_keyset=True)
