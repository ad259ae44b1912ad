"""A contender turns a cell's inputs into a differentiable function of x, or None if it cannot."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.softmax.cells import SCALE, Cell, Inputs

Function = Callable[[Tensor], Tensor]


def ours(inputs: Inputs) -> Function:
    return lambda x: warpmax.softmax(
        x,
        scale=SCALE,
        hide=inputs.hide,
        bias=inputs.bias,
        causal=inputs.causal,
        dropout_p=inputs.dropout_p,
    )


def _composed(x: Tensor, hide: Tensor | None, bias: Tensor | None, dropout_p: float) -> Tensor:
    scores = x * SCALE
    if bias is not None:
        scores = scores + bias
    if hide is not None:
        scores = scores.masked_fill(hide, -torch.inf)
    y = torch.softmax(scores, -1)
    return torch.nn.functional.dropout(y, dropout_p) if dropout_p else y


def _future(x: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-1], device=x.device)
    return positions > positions[:, None]


def eager(inputs: Inputs) -> Function:
    hide = _future(inputs.x) if inputs.causal else inputs.hide
    return lambda x: _composed(x, hide, inputs.bias, inputs.dropout_p)


def compiled(inputs: Inputs) -> Function:
    def function(x: Tensor) -> Tensor:
        hide = _future(x) if inputs.causal else inputs.hide
        return _composed(x, hide, inputs.bias, inputs.dropout_p)

    return timing.compiled(function)


def warm_compile_cache(cell: Cell) -> None:
    """Fills torch.compile's cache on disk, which several processes do faster than one."""
    inputs = cell.inputs("cuda")
    torch.autograd.grad(compiled(inputs)(inputs.x), inputs.x, inputs.grad)


def apex_module(name: str) -> ModuleType | None:
    """Apex's compiled module, and never warpmax's Python module of the same name."""
    module = importlib.import_module(name)
    return None if str(module.__file__).endswith(".py") else module


class _ApexSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: ModuleType, x: Tensor, *mask: Tensor) -> Any:
        y = module.forward(x, *mask, SCALE)
        ctx.module = module
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_x = ctx.module.backward(grad, *ctx.saved_tensors, SCALE)
        return (None, grad_x, None)[: len(ctx.needs_input_grad)]


def apex(inputs: Inputs) -> Function | None:
    keys = inputs.x.shape[-1]
    kind = "upper_triang_masked_" if inputs.causal else "" if inputs.hide is None else "masked_"
    module = apex_module(f"scaled_{kind}softmax_cuda")
    # Other lengths fault on a misaligned address, which would end the run.
    if module is None or inputs.bias is not None or keys % 4 != 0 or keys > 16384:
        return None
    if inputs.causal:
        return lambda x: _ApexSoftmax.apply(module, x.flatten(0, 1)).view(x.shape)
    mask = [] if inputs.hide is None else [inputs.hide]
    return lambda x: _ApexSoftmax.apply(module, x, *mask)


CONTENDERS: dict[str, Callable[[Inputs], Function | None]] = {
    "warpmax": ours,
    "eager": eager,
    "torch.compile": compiled,
    "Apex": apex,
}
