"""A quick comparison of both ops, forward and backward, with the reference in float64."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _reference
from .._attention import attention
from .._softmax import softmax

# Of the largest value. These catch a broken build; the test suite holds the documented accuracy.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-15}


def failures(device: str) -> Iterator[str]:
    """A line for each result that is wrong and each call that raises."""
    for dtype, tolerance in _TOLERANCES.items():
        for name, check in {"softmax": _softmax_errors, "attention": _attention_errors}.items():
            try:
                errors = check(device, dtype)
            except RuntimeError as error:
                yield f"{name} in {dtype} raised: {error}"
                continue
            for part, size in errors.items():
                if not size <= tolerance:  # NaN too
                    yield f"{name} in {dtype}: {part} is off by {size:.1e} of its largest value"


def _softmax_errors(device: str, dtype: torch.dtype) -> dict[str, float]:
    return _errors(
        lambda x: softmax(x, scale=0.5, causal=True),
        lambda x: _reference.probabilities(_reference.scores(x, scale=0.5, causal=True)),
        {"x": (2, 50, 197)},
        device,
        dtype,
    )


def _attention_errors(device: str, dtype: torch.dtype) -> dict[str, float]:
    return _errors(
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: _reference.attention(q, k, v, causal=True)[0],
        {"q": (1, 150, 2, 64), "k": (1, 197, 1, 64), "v": (1, 197, 1, 64)},
        device,
        dtype,
    )


def _errors(
    ours: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: dict[str, tuple[int, ...]],
    device: str,
    dtype: torch.dtype,
) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes.values()]
    inputs = [value.to(device, copy=True).requires_grad_() for value in values]
    exact_inputs = [value.double().requires_grad_() for value in values]

    out, exact_out = ours(*inputs), reference(*exact_inputs)
    grad = torch.randn(out.shape, generator=generator).to(dtype)
    results = (out, *torch.autograd.grad(out, inputs, grad.to(device)))
    exact = (exact_out, *torch.autograd.grad(exact_out, exact_inputs, grad.double()))
    names = ("the result", *(f"the gradient of {name}" for name in shapes))
    return {
        name: ((got.cpu() - wanted).abs().max() / wanted.abs().max()).item()
        for name, got, wanted in zip(names, results, exact, strict=True)
    }
