"""Ops whose kernels are Python, so that autograd and the compiler take them whole."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # which does not import Dynamo until it is called

from .op import Op, Results, Signature
from .options import Arguments

_library = torch.library.Library("warpmax", "FRAGMENT")


def define(
    name: str,
    own: dict[str, str],
    base: Op | None,
    results: Sequence[str],
    run: Callable[[Arguments], Results],
    shapes: Callable[[Arguments], Results],
) -> Signature:
    """It takes `own`, which gives each argument's type, and then all that `base` takes."""
    inputs = [f"{kind} {argument}" for argument, kind in own.items()]
    if base is not None:
        inputs.append(str(base.overload._schema).partition("(")[2].partition(") ->")[0])
    _library.define(f"{name}({', '.join(inputs)}) -> ({', '.join(['Tensor'] * len(results))})")
    op = Signature(name, dict.fromkeys(own) | (base.defaults if base else {}), results)
    _library.impl(name, _disable_dynamo(op.by_position(run)), "CompositeExplicitAutograd")
    torch.library.register_fake(op.overload, op.by_position(shapes), lib=_library)
    return op


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def own_graph(device: torch.device) -> Iterator[None]:
    """Autograd is off inside an op, and the caller's autocast and hooks are not meant for this."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if has_saved_tensor_hooks():
            keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
            stack.enter_context(keep)
        yield
