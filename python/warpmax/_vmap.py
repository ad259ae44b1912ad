"""`torch.vmap` rules: the mapped dimension becomes one more leading dimension of the scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._attention_autograd import FIRST_OPTION
from ._ops import Options

Dim = int | None
Results = tuple[tuple[Tensor | None, ...], tuple[Dim, ...]]

# A sample is padded to this rank, so that the mapped dimension is never taken for heads or a batch.
_MIN_RANK = 4


class _Batch:
    """Moves tensors into, and results out of, the layout `[mapped, *padded sample]`."""

    def __init__(self, info: Any, scores: Tensor, dim: Dim) -> None:
        self.size: int = info.batch_size
        self.sample_rank = scores.dim() - (dim is not None)
        self.rank = max(self.sample_rank, _MIN_RANK)

    def shape(self, sample: Sequence[int]) -> tuple[int, ...]:
        return (self.size, *[1] * (self.rank - len(sample)), *sample)

    def broadcastable(self, tensor: Tensor | None, dim: Dim, name: str) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.dim() - (dim is not None) > self.sample_rank:
            raise ValueError(
                f"{name} has more dimensions than the scores, which it must broadcast to"
            )
        return tensor if dim is None else self.full(tensor, dim)

    def full(self, tensor: Tensor, dim: Dim) -> Tensor:
        tensor = tensor.expand(self.size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        return tensor.view(self.shape(tensor.shape[1:]))

    def written(self, tensor: Tensor, dim: Dim, name: str) -> Tensor:
        if dim is None:
            raise ValueError(
                f"{name} is written in place, so vmap must map it if it maps any input"
            )
        return self.full(tensor, dim)

    def options(self, options: Options, dims: Sequence[Dim]) -> Options:
        return options._replace(
            hide=self.broadcastable(options.hide, dims[0], "hide"),
            bias=self.broadcastable(options.bias, dims[1], "bias"),
        )

    def result(self, tensor: Tensor | None, sample_rank: int) -> Tensor | None:
        if tensor is None:
            return None
        return tensor.view(self.size, *tensor.shape[tensor.dim() - sample_rank :])


def _mapped(*results: Tensor | None) -> Results:
    return results, tuple(None if result is None else 0 for result in results)


def _needs_loop(options: Options, dims: Sequence[Dim]) -> bool:
    """Slopes and sinks have no axis for samples, and dropout numbers each sample from zero."""
    return options.seed is not None or dims[2] is not None or dims[3] is not None


def _loop(op: Any, info: Any, dims: Sequence[Any], arguments: Sequence[Any]) -> Results:
    samples = [
        op(
            *(
                value.select(dim, sample) if isinstance(dim, int) else value
                for value, dim in zip(arguments, dims, strict=True)
            )
        )
        for sample in range(info.batch_size)
    ]
    return _mapped(*(None if r[0] is None else torch.stack(r) for r in zip(*samples, strict=True)))


def _softmax(info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    x, *rest, dtype = arguments
    options = Options(*rest)
    if _needs_loop(options, dims[1:]):
        return _loop(_ops.softmax, info, dims, arguments)
    batch = _Batch(info, x, dims[0])
    y, stats = _ops.softmax(batch.full(x, dims[0]), *batch.options(options, dims[1:]), dtype)
    return _mapped(
        batch.result(y, batch.sample_rank), batch.result(stats, max(batch.sample_rank, 1))
    )


def _softmax_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    grad, saved, stats, *rest, x_dtype, wants_x, bias_shape = arguments
    options = Options(*rest)
    if _needs_loop(options, dims[3:]):
        return _loop(_ops.softmax_backward, info, dims, arguments)
    batch = _Batch(info, saved, dims[1])
    grad_x, grad_bias, grad_sink = _ops.softmax_backward(
        batch.full(grad, dims[0]),
        batch.full(saved, dims[1]),
        None if stats is None else batch.full(stats, dims[2]),
        *batch.options(options, dims[3:]),
        x_dtype,
        wants_x,
        None if bias_shape is None else batch.shape(bias_shape),
    )
    return _mapped(
        batch.result(grad_x, batch.sample_rank),
        batch.result(grad_bias, len(bias_shape or ())),
        batch.result(grad_sink, max(batch.sample_rank, 1)),
    )


def _softmax_in_place(
    info: Any, dims: Sequence[Dim], x: Tensor, hide: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[None, None]:
    batch = _Batch(info, x, dims[0])
    options = batch.options(Options(hide, bias), dims[1:])
    _ops.softmax_in_place(batch.written(x, dims[0], "x"), options.hide, options.bias, *rest)
    return None, None


def _softmax_backward_into(
    info: Any, dims: Sequence[Dim], grad: Tensor, y: Tensor, scale: float, out: Tensor
) -> tuple[None, None]:
    batch = _Batch(info, y, dims[1])
    _ops.softmax_backward_into(
        batch.full(grad, dims[0]), batch.full(y, dims[1]), scale, batch.written(out, dims[3], "out")
    )
    return None, None


def _attention(info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    """Samples join the batch, unless that would copy an option out to the scores' size."""
    q, k, v, offsets = arguments[:4]
    options = Options(*arguments[FIRST_OPTION:-3])
    per_batch = [(options.hide, 4), (options.bias, 4), (options.alibi_slopes, 2)]
    if (
        offsets is not None
        or options.seed is not None
        or None in dims[:3]
        or any(dim is not None for dim in dims[3:])
        or any(t.dim() != 5 for t in (q, k, v))
        or any(t is not None and t.dim() == rank and len(t) != 1 for t, rank in per_batch)
    ):
        return _loop(_ops.attention, info, dims, arguments)
    q, k, v = (t.movedim(dim, 0) for t, dim in zip((q, k, v), dims, strict=False))
    results = _ops.attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *arguments[3:])
    return _mapped(*(r if r is None else r.unflatten(0, q.shape[:2]) for r in results))


def _attention_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    return _loop(_ops.attention_backward, info, dims, arguments)


def register() -> None:
    torch.library.register_vmap(_ops.attention, _attention)
    torch.library.register_vmap(_ops.attention_backward, _attention_backward)
    torch.library.register_vmap(_ops.softmax, _softmax)
    torch.library.register_vmap(_ops.softmax_backward, _softmax_backward)
    torch.library.register_vmap(_ops.softmax_in_place, _softmax_in_place)
    torch.library.register_vmap(_ops.softmax_backward_into, _softmax_backward_into)
