"""Softmax's derivatives, and the cheapest way to call an op that is still right.

Each rule is a `setup` and a `backward` function. They serve `torch.ops` (and so `torch.compile`),
a Function for `torch.func`, and a cheaper Function for ordinary calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _ops
from ._ops import BIAS, SINK, TENSOR_OPTIONS, Options

_functorch_active = torch._C._are_functorch_transforms_active
_in_dynamo = torch.compiler.is_dynamo_compiling

MaybeTensor = Tensor | None


def softmax(x: Tensor, options: tuple[Any, ...], dtype: torch.dtype | None) -> Tensor:
    """`options` is an `Options`, or a plain tuple like one."""
    call: Callable[..., tuple[Tensor, MaybeTensor]]
    bias, sink = options[BIAS], options[SINK]
    if _functorch_active():
        call = traced().softmax if _in_dynamo() else TransformableSoftmax.apply
    elif torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(x):
        call = _ops.softmax
    elif forward_ad._current_level >= 0 or (
        torch.is_grad_enabled()
        and (
            x.requires_grad
            or (bias is not None and bias.requires_grad)
            or (sink is not None and sink.requires_grad)
        )
    ):
        call = _Softmax.apply
    else:
        call = _ops.direct_softmax
    return call(x, *options, dtype)[0]


def softmax_backward(
    grad: Tensor,
    saved: Tensor,
    stats: MaybeTensor,
    options: Options,
    x_dtype: torch.dtype | None = None,
    wants_x: bool = True,
    bias_shape: torch.Size | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of x, the bias and, row by row, the sink; None where there is none."""
    arguments = (grad, saved, stats, *options, x_dtype, wants_x, bias_shape)
    grad_x, grad_bias, sink_rows = run_backward(
        _ops.softmax_backward, TransformableBackward, "softmax_backward", arguments
    )
    return grad_x, grad_bias, sink_rows


def run_backward(op: Any, transformable: Any, traced_name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls a backward op the cheapest way that is still right."""
    if _functorch_active() or forward_ad._current_level >= 0:
        call = getattr(traced(), traced_name) if _in_dynamo() else transformable.apply
        return call(*arguments)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return op(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def traced() -> Any:
    from . import _traced_transforms

    return _traced_transforms


def _save(ctx: Any, options: Options, *tensors: MaybeTensor) -> None:
    ctx.save_for_backward(*tensors, *options[:TENSOR_OPTIONS])
    ctx.scalar_options = options[TENSOR_OPTIONS:]


def _restore(ctx: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    return Options(*saved[-TENSOR_OPTIONS:], *ctx.scalar_options), *saved[:-TENSOR_OPTIONS]


def _option_gradients(bias: MaybeTensor, sink: MaybeTensor) -> tuple[MaybeTensor, ...]:
    gradients: list[MaybeTensor] = [None] * len(Options._fields)
    gradients[BIAS], gradients[SINK] = bias, sink
    return tuple(gradients)


def sum_per_head(per_row: Tensor) -> Tensor:
    heads = per_row.shape[-3] if per_row.dim() >= 3 else 1
    return torch.atleast_3d(per_row).sum_to_size(heads, 1, 1).reshape(heads)


def _softmax_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, MaybeTensor]) -> None:
    x, options = inputs[0], Options(*inputs[1:-1])
    y, stats = output
    ctx.x_dtype = x.dtype
    ctx.bias_shape = None if options.bias is None else options.bias.shape
    ctx.set_materialize_grads(False)
    if stats is None:
        _save(
            ctx,
            Options(
                scale=options.scale,
                left=options.left,
                right=options.right,
                top_left=options.top_left,
            ),
            y,
            None,
        )
    else:
        ctx.mark_non_differentiable(stats)
        _save(ctx, options, x, stats)


def _softmax_backward(ctx: Any, grad: MaybeTensor, _: MaybeTensor) -> tuple[MaybeTensor, ...]:
    wants_x, *wants = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    options, saved, stats = _restore(ctx)
    bias_shape = ctx.bias_shape if wants[BIAS] else None
    grad_x, grad_bias, grad_sink = softmax_backward(
        grad, saved, stats, options, ctx.x_dtype, wants_x, bias_shape
    )
    grad_sink = sum_per_head(grad_sink) if wants[SINK] else None
    return grad_x, *_option_gradients(grad_bias, grad_sink), None


def _backward_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[MaybeTensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    _save(ctx, Options(*inputs[3:-3]), *inputs[:3])


def _backward_backward(
    ctx: Any, for_x: MaybeTensor, for_bias: MaybeTensor, for_sink: MaybeTensor
) -> tuple[MaybeTensor, ...]:
    """The second derivative, in differentiable PyTorch ops and ours.

    With probabilities p, and y after dropout, every first derivative is linear in the scores'
    gradient `y * grad - p * dot`, where `dot = sum(y * grad)`. `weight` multiplies that.
    """
    options, grad, saved, stats = _restore(ctx)
    work = torch.promote_types(saved.dtype, torch.float32)
    undropped = options._replace(seed=None, dropout_p=0.0)
    if stats is None:
        y = p = saved.to(work)
    else:
        y = softmax(saved, options, work)
        p = softmax(saved, undropped, work) if options.dropout_p else y
    shows = p != 0
    grad = grad.to(work).where(shows, 0)

    weight = torch.zeros_like(p)
    if for_x is not None:
        through_x = for_x.to(work).where(shows, 0) * options.scale
        if options.softcap is not None:
            unit = torch.tanh(saved.to(work).where(shows, 0) * (options.scale / options.softcap))
            through_x = through_x * (1 - unit * unit)
        weight = weight + through_x
    if for_bias is not None:
        weight = weight + for_bias
    if for_sink is not None:
        weight = weight - for_sink

    dot = (y * grad).sum(-1, keepdim=True)
    centred = (weight - (weight * p).sum(-1, keepdim=True)).where(shows, 0)
    by_grad, by_y, by_p = y * centred, grad * centred, (-weight * dot).where(shows, 0)
    if stats is None:
        return by_grad, by_y + by_p, None, *_option_gradients(None, None), None, None, None

    bias_shape = None if options.bias is None else options.bias.shape
    by_x, by_bias, by_sink = (
        None if first is None else first + second
        for first, second in zip(
            softmax_backward(by_y, saved, stats, options, bias_shape=bias_shape),
            softmax_backward(by_p, saved, stats, undropped, bias_shape=bias_shape),
            strict=True,
        )
    )
    if for_x is not None and options.softcap is not None:
        curvature = -2 * options.scale / options.softcap * unit
        by_x = by_x + (through_x * curvature * (y * grad - p * dot)).where(shows, 0)
    by_sink = None if by_sink is None else sum_per_head(by_sink)
    return by_grad, by_x, None, *_option_gradients(by_bias, by_sink), None, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _ops.direct_softmax(*inputs)
        _softmax_setup(ctx, inputs, output)
        return output

    backward = staticmethod(_softmax_backward)


class TransformableSoftmax(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _ops.softmax(*inputs)

    setup_context = staticmethod(_softmax_setup)
    backward = staticmethod(_softmax_backward)


class TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _ops.softmax_backward(*inputs)

    setup_context = staticmethod(_backward_setup)
    backward = staticmethod(_backward_backward)


torch.library.register_autograd(_ops.softmax, _softmax_backward, setup_context=_softmax_setup)
torch.library.register_autograd(
    _ops.softmax_backward, _backward_backward, setup_context=_backward_setup
)
