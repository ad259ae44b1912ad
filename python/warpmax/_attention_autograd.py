"""The cheapest way to call the attention op that is still right."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _ops

_NO_BACKWARD = (
    "warpmax.attention has no derivative yet. Call it under torch.no_grad(), or train with "
    "warpmax.softmax"
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    wants_lse: bool,
    wants_probs: bool,
) -> tuple[Tensor, Any, Any]:
    if forward_ad._current_level >= 0:
        tensors = (t for t in (q, k, v, *options) if isinstance(t, Tensor))
        if any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise NotImplementedError(_NO_BACKWARD)
    bias, sink = options[_ops.BIAS], options[_ops.SINK]
    needs_dispatcher = (
        torch._C._are_functorch_transforms_active()
        or torch.compiler.is_compiling()
        or torch.overrides.has_torch_function_variadic(q, k, v)
        or (
            torch.is_grad_enabled()
            and any(t is not None and t.requires_grad for t in (q, k, v, bias, sink))
        )
    )
    call = _ops.attention if needs_dispatcher else _ops.direct_attention
    return call(q, k, v, *packing, *options, wants_lse, wants_probs)


def _backward(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError(_NO_BACKWARD)


torch.library.register_autograd(_ops.attention, _backward)
