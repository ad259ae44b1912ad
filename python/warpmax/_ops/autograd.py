"""Carries a derivative through `torch.ops`, and so through `torch.compile` and `torch.func`.

A rule has `results`, the names of those that have a gradient; `keep(arguments, results)`, which
gives what the backward pass needs; and `gradients(kept, grads, wanted)`. First derivatives are the
extension's, whose own node carries them in ordinary eager calls.

`torch.library.register_autograd` would not do, since `torch.func` refuses the Function that it
makes. A single-level Function is what `torch.func` applies at each of its levels, as it does for
PyTorch's own ops.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .op import Results, Signature
from .options import Arguments

library = torch.library.Library("warpmax", "IMPL")


class Rule(Protocol):
    @property
    def results(self) -> Sequence[str]: ...

    def keep(self, arguments: Arguments, results: Results) -> Arguments: ...

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments: ...


def register(op: Signature, rule: Rule) -> None:
    def below_autograd(keys: Any, values: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.overload.redispatch(keys & torch._C._after_autograd_keyset, *values)

    def forward(call: Any, *values: Any) -> Any:
        return call(values)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        results = op.named_results(output)
        with torch._C._AutoDispatchBelowAutograd():
            kept = rule.keep(op.named(inputs[1:]), results)
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.tensor_names))
        ctx.others = kept
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for name, t in results.items() if name not in rule.results))

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        kept = ctx.others | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        needs = dict(zip(op.defaults, ctx.needs_input_grad[1:], strict=False))
        wanted = [name for name, is_needed in needs.items() if is_needed]
        found = rule.gradients(kept, op.named_results(grads), wanted)
        return None, *(found.get(name) if needs[name] else None for name in needs)

    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"warpmax.{op.name} has no forward-mode derivative, or jvp")

    functions: list[Any] = [forward, setup_context, backward, jvp]
    methods: dict[str, Any] = {f.__name__: staticmethod(f) for f in functions}
    # Compiled autograd asks every Function for this.
    methods["_compiled_autograd_key"] = staticmethod(torch.autograd.Function._compiled_autograd_key)
    function: Any = type(f"warpmax_{op.name}", (_SingleLevelFunction,), methods)

    def kernel(keys: Any, *values: Any) -> Any:
        reverse, tangents = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        if not (reverse and torch._C._any_requires_grad(*values)) and forward_ad._current_level < 0:
            return below_autograd(keys, values)

        def call(values: Sequence[Any]) -> Any:
            # A Function turns both off, and the outer levels of `torch.func` need them.
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(tangents):
                return below_autograd(keys, values)

        with enable_single_level_autograd_function():
            return function.apply(call, *values)

    library.impl(op.overload, kernel, "Autograd", with_keyset=True)
