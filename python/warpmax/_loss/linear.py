"""The loss of a linear layer's logits, which exist only a chunk of tokens at a time.

One op serves both passes. A sum of losses has gradients that its own gradient merely multiplies,
so the forward pass works them out while it has the logits. Losses that are returned token by token
take a second call, which makes the logits again.
"""

import torch
from torch import Tensor

from .._arguments import working_type
from .._derivatives import autograd
from .._ops import python_op
from .._ops.op import Op, Results
from .._ops.options import Arguments
from .group import across_ranks
from .tokens import Tokens

_INPUTS = ("input", "linear_weight", "linear_bias")
# Each chunk reads and writes the weight's whole gradient, so a chunk must not be too small.
_CHUNK_BYTES = {"cuda": 3 * 2**28, "cpu": 2**25}
_FEWEST_TOKENS = 256
_SCALED_COPY = Op("scaled_copy")


def linear_losses(call: Arguments, per_token: bool) -> Tensor:
    """Each token's loss, or their sum. `input` is `[tokens, width]`."""
    if autograd.is_transformed():
        return _unchunked(call | {"per_token": per_token})
    needs = [name for name in _INPUTS if name in call and call[name].requires_grad]
    # A trace must be the same with gradients and without.
    is_early = torch.is_grad_enabled() and not per_token and not torch.jit._trace.is_tracing()
    wanted = needs if is_early else []
    return _LINEAR.dispatch(call | {"per_token": per_token, "wanted": " ".join(wanted)})["loss"]


def _logits(call: Arguments, input: Tensor) -> Tensor:
    return torch.nn.functional.linear(input, call["linear_weight"], call.get("linear_bias"))


def _unchunked(call: Arguments) -> Tensor:
    """For every derivative but the first gradients."""
    logits = _logits(call, across_ranks(call["input"], "copy", call))
    losses = Tokens(call | {"logits": logits, "overwrites": False}).losses()
    return losses if call["per_token"] else losses.sum()


def _empty_results(call: Arguments) -> Results:
    """The gradients are in the working precision, under their inputs' names."""
    shapes = {name: call[name].shape for name in call["wanted"].split()}
    shapes["loss"] = call["target"].shape if call["per_token"] else ()
    work = working_type(call["input"])
    return {name: call["input"].new_empty(shape, dtype=work) for name, shape in shapes.items()}


def _magnifier(call: Arguments, grad: Tensor) -> Tensor:
    """What brings the logits' gradient near the top of fp16's range, so that none of it underflows.

    It is a power of two, and leaves room for the z-loss of the largest logit that fp16 holds.
    """
    largest = call["weight"].abs().max() if "weight" in call else 1
    scale = abs(call["scale"])
    largest_lse = torch.finfo(torch.float16).max * scale + 32
    grad = grad.where(call["target"].long() != call["ignore_index"], 0)  # theirs may be anything
    largest = (largest + 2 * call["z_loss"] * largest_lse) * scale * grad.abs().max()
    return (2.0**14 / largest).log2().floor().clamp(-100, 100).exp2()


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, is_first: bool) -> None:
    beta = 0 if is_first else 1
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    else:  # the CPU has no product that widens its result
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def _add_chunk(call: Arguments, rows: slice, grad: Tensor, results: Results) -> Tensor:
    """Adds to the gradients among `results`, and returns the tokens' losses."""
    input = call["input"][rows]
    logits = _logits(call, input).requires_grad_(bool(call["wanted"]))
    chunk = call | {"logits": logits, "target": call["target"][rows], "overwrites": True}
    losses = Tokens(chunk).losses()
    if call["wanted"]:
        (grad_logits,) = torch.autograd.grad(losses, logits, grad[rows])
    if "input" in results:
        _add_product(results["input"][rows], grad_logits, call["linear_weight"], is_first=True)
    if "linear_weight" in results:
        _add_product(results["linear_weight"], grad_logits.T, input, is_first=rows.start == 0)
    if "linear_bias" in results:
        results["linear_bias"] += grad_logits.sum(0, dtype=losses.dtype)
    return losses.detach()


def _run(call: Arguments) -> Results:
    call = {name: t.detach() if isinstance(t, Tensor) else t for name, t in call.items()}
    input, classes = call["input"], len(call["linear_weight"])
    step = max(_CHUNK_BYTES[input.device.type] // (classes * input.itemsize), _FEWEST_TOKENS)
    step -= step % _FEWEST_TOKENS
    with python_op.own_graph(input.device):
        results = _empty_results(call)
        for name in call["wanted"].split():
            if name == "linear_bias" or len(input) == 0:  # the first product writes any other
                results[name].zero_()
        losses = results["loss"].new_empty(len(input))
        grad = call.get("grad", torch.ones_like(losses))
        magnifies = input.dtype == torch.float16 and len(input) > 0
        magnifier = _magnifier(call, grad) if magnifies else 1
        grad = grad * magnifier
        for first in range(0, len(input), step):
            rows = slice(first, first + step)
            losses[rows] = _add_chunk(call, rows, grad, results)
        for name in call["wanted"].split() if magnifies else ():
            results[name] /= magnifier
        if "input" in results:
            results["input"] = across_ranks(results["input"], "sum", call)
        return results | {"loss": losses if call["per_token"] else losses.sum()}


class _OfLinear:
    results = ("loss",)

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        return arguments | {f"sum of {name}": results[name] for name in _INPUTS if name in results}

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        if "loss" not in grads:
            return {}
        grad = grads["loss"]
        if autograd.is_differentiated():

            def loss(inputs: Arguments) -> Tensor:
                return _unchunked(kept | inputs)

            return torch.func.vjp(loss, {name: kept[name] for name in wanted})[1](grad)[0]
        if all(f"sum of {name}" in kept for name in wanted):
            return {
                name: _scaled(kept[f"sum of {name}"], grad, kept[name].dtype) for name in wanted
            }
        again = {"grad": grad.expand(kept["target"].shape), "wanted": " ".join(wanted)}
        return _LINEAR.dispatch(kept | again)

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        raise NotImplementedError(
            "a traced linear_cross_entropy has no forward mode; call the function itself"
        )


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In eager mode with no second tensor of the working precision."""
    if total.dtype == dtype or type(factor) is not Tensor:
        return (total * factor).to(dtype)
    return _SCALED_COPY({"sums": total, "factor": factor, "dtype": dtype})["result"]


_LINEAR = python_op.define(
    "linear_losses",
    dict.fromkeys(("input", "linear_weight", "target"), "Tensor")
    | dict.fromkeys(("linear_bias", "weight", "grad"), "Tensor?")
    | dict.fromkeys(("scale", "label_smoothing", "z_loss"), "float")
    | dict.fromkeys(("ignore_index", "rank", "ranks"), "SymInt")
    | {"softcap": "float?", "group": "str?", "per_token": "bool", "wanted": "str"},
    None,
    ("loss", *_INPUTS),
    _run,
    _empty_results,
)
autograd.register(_LINEAR, _OfLinear())
