"""Attention's derivative, and the cheapest way to call its op that is still right.

As in `_autograd`, one `setup` and one `backward` serve `torch.ops` and `torch.func`. Ordinary calls
take the same rule in C++.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _ops
from ._autograd import MaybeTensor, run_backward, sum_per_head, traced
from ._ops import BIAS, SINK, TENSOR_OPTIONS, Options, Packing

_functorch_active = torch._C._are_functorch_transforms_active
_in_dynamo = torch.compiler.is_dynamo_compiling

# Both ops start with q, k, v, the packing, the options and `deterministic`.
FIRST_OPTION = 3 + len(Packing._fields)
_LENGTHS = 3 + Packing._fields.index("max_seqlen_q")
_SCALARS = FIRST_OPTION + TENSOR_OPTIONS
_SHARED = FIRST_OPTION + len(Options._fields) + 1


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    deterministic: bool,
    wants_lse: bool,
    wants_probs: bool,
) -> tuple[Tensor, Any, Any]:
    call = _choose_call(q, k, v, options)
    # A traced call may be differentiated later.
    wants_lse = wants_lse or call is not _ops.direct_attention
    out, lse, _, probs = call(q, k, v, *packing, *options, deterministic, wants_lse, wants_probs)
    return out, lse, probs


def sequence_first_attention(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], deterministic: bool
) -> Tensor:
    """From `[S, B, H, D]` to `[S, B, H * Dv]`. `options` are for one sequence of `B * H` heads."""
    if _choose_call(q, k, v, options) is _ops.differentiable_attention:
        return _ops.differentiable_sequence_first_attention(
            q, k, v, *_ops.DENSE, *options, deterministic, True, False
        )[0]
    queries, batch, heads, _ = q.shape
    q, k, v = (t.flatten(1, 2).unsqueeze(0) for t in (q, k, v))
    out, _, _ = attention(q, k, v, _ops.DENSE, options, deterministic, False, False)
    return out.view(queries, batch, heads * v.shape[3])


def _choose_call(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...]
) -> Callable[..., tuple[Tensor, Any, Any, Any]]:
    if _functorch_active():
        return traced().attention if _in_dynamo() else TransformableAttention.apply
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function_variadic(q, k, v):
        return _ops.attention
    if forward_ad._current_level >= 0:
        return TransformableAttention.apply  # which raises if there is a tangent
    if torch.is_grad_enabled():
        for tensor in (q, k, v, options[BIAS], options[SINK]):
            if tensor is not None and tensor.requires_grad:
                return _ops.differentiable_attention
    return _ops.direct_attention


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[MaybeTensor, ...]) -> None:
    out, lse, residual, _ = output
    ctx.save_for_backward(*inputs[:_LENGTHS], *inputs[FIRST_OPTION:_SCALARS], out, lse, residual)
    ctx.scalars = inputs[_LENGTHS:FIRST_OPTION], inputs[_SCALARS:_SHARED]
    ctx.set_materialize_grads(False)
    if residual is not None:
        ctx.mark_non_differentiable(residual)


def _backward(
    ctx: Any, grad_out: MaybeTensor, grad_lse: MaybeTensor, _: MaybeTensor, grad_probs: MaybeTensor
) -> tuple[MaybeTensor, ...]:
    if grad_probs is not None:
        raise NotImplementedError(
            "the probs of warpmax.attention have no derivative; detach them, or use warpmax.softmax"
        )
    *tensors, out, lse, residual = ctx.saved_tensors
    lengths, scalars = ctx.scalars
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    wants = ctx.needs_input_grad
    gradients: list[MaybeTensor] = [None] * len(wants)
    *gradients[:3], gradients[FIRST_OPTION + BIAS], sink_rows = run_backward(
        _ops.attention_backward,
        TransformableBackward,
        "attention_backward",
        (
            *tensors[:_LENGTHS],
            *lengths,
            *tensors[_LENGTHS:],
            *scalars,
            out,
            lse,
            residual,
            grad_out,
            grad_lse,
            wants[FIRST_OPTION + BIAS],
        ),
    )
    if wants[FIRST_OPTION + SINK]:
        gradients[FIRST_OPTION + SINK] = sum_per_head(sink_rows.unsqueeze(-1))
    return tuple(gradients)


def _refuse_second_derivative(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError(
        "warpmax.attention has no second derivative; warpmax.softmax between two matmuls has one"
    )


class TransformableAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _ops.attention(*inputs)

    setup_context = staticmethod(_setup)
    backward = staticmethod(_backward)


class TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _ops.attention_backward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Keeps nothing, as its backward only raises."""

    backward = staticmethod(_refuse_second_derivative)


torch.library.register_autograd(_ops.attention, _backward, setup_context=_setup)
torch.library.register_autograd(_ops.attention_backward, _refuse_second_derivative)
