"""An op, and the one choice of how to call it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import is_dtensor
from .extension import native
from .options import LAYOUTS, Arguments

Results = dict[str, Any]  # by name; one that the call does not give is absent

_is_compiling = torch.compiler.is_compiling
_is_jit_tracing = torch._C._is_tracing
_has_torch_function = torch.overrides.has_torch_function


class Signature:
    """`torch.ops.warpmax.<name>`, with arguments and results by name."""

    def __init__(self, name: str, defaults: Arguments, results: Sequence[str]) -> None:
        self.name = name
        self.overload = getattr(torch.ops.warpmax, name).default
        self.defaults = defaults
        self.results = tuple(results)

    def dispatch(self, arguments: Arguments) -> Results:
        return self.named_results(self.overload(*self.in_order(arguments)))

    def in_order(self, arguments: Arguments) -> list[Any]:
        return [arguments.get(name, default) for name, default in self.defaults.items()]

    def named(self, values: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out last arguments that have their defaults."""
        pairs = zip(self.defaults, values, strict=False)
        return {name: value for name, value in pairs if value is not None}

    def by_position(self, kernel: Callable[[Arguments], Results]) -> Callable[..., Any]:
        """`kernel` as the dispatcher calls it."""

        def call(*values: Any) -> Any:
            results = tuple(map(kernel(self.named(values)).get, self.results))
            return results if len(results) > 1 else next(iter(results), None)

        return call

    def named_results(self, values: Sequence[Any] | Tensor | None) -> Results:
        values = (values,) if isinstance(values, Tensor) else values or ()
        pairs = zip(self.results, values, strict=True)
        return {name: value for name, value in pairs if value is not None}


class Op(Signature):
    """An op of the extension."""

    def __init__(self, name: str) -> None:
        self.native = native.Op.named(name)
        super().__init__(name, self.native.defaults, self.native.results)
        self._scores = [name for name in self.defaults if name in ("x", "q", "grad", "saved")]
        self._call_natively = self.native.call
        flag = self.native.derivative and self.native.derivative.flag
        self._if_traced = {flag: True} if flag else {}  # as it may be differentiated later

    def __call__(self, arguments: Arguments) -> Results:
        """The cheapest way that is still right. The native call deals with autograd."""
        for name in self._scores:
            if type(arguments[name]) is not Tensor and is_dtensor(arguments[name]):
                from .._dtensor import rules

                return rules.call(self, arguments, LAYOUTS)
        if _is_compiling() or _is_jit_tracing() or _has_torch_function(tuple(arguments.values())):
            return self.dispatch({**arguments, **self._if_traced})
        return self._call_natively(arguments)

    def check(self, arguments: Arguments) -> Results:
        """Raises what the call would, and gives its results on the meta device."""
        return self({name: _on_meta(value) for name, value in arguments.items()})


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")
