"""The cells of the softmax benchmark: shapes, modes, inputs, and the bytes each must move."""

from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, int, int, int]

SCALE = 0.125
DROPOUT = 0.1
MODES = ("scaled", "masked", "causal", "key bias", "bias + dropout")

GRID_SHAPES: list[Shape] = [
    (4096, 16, 64, 64),
    (512, 12, 197, 197),
    (64, 16, 512, 512),
    (16, 16, 1024, 1024),
    (8, 12, 1500, 1500),
    (4, 16, 2048, 2048),
    (1, 16, 4096, 4096),
    (1, 4, 8192, 8192),
    (1, 4, 4096, 16384),
    (1, 4, 1024, 50257),
    (1, 4, 512, 131072),
]
BIASED_LENGTHS = (197, 512, 2048)

# Mostly just past a kernel shape's capacity, where the most threads idle.
BETWEEN_LENGTHS = (72, 100, 136, 264, 392, 520, 777, 1032, 1201, 1544, 2056, 3000, 4104, 6001)
BETWEEN_LONG_LENGTHS = (8200, 12000, 20001, 32768, 65544, 100000)


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    grad: Tensor
    hide: Tensor | None
    bias: Tensor | None
    causal: bool
    dropout_p: float


@dataclass(frozen=True)
class Cell:
    mode: str
    shape: Shape
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, device: str) -> Inputs:
        b, h, q, k = self.shape
        bias_shape = {"key bias": (b, 1, 1, k), "bias + dropout": (1, h, q, k)}.get(self.mode)
        return Inputs(
            x=torch.randn(self.shape, device=device, dtype=self.dtype).mul_(8).requires_grad_(),
            grad=torch.randn(self.shape, device=device, dtype=self.dtype),
            hide=torch.rand(b, 1, q, k, device=device) < 0.5 if self.mode == "masked" else None,
            bias=torch.randn(bias_shape, device=device, dtype=self.dtype) if bias_shape else None,
            causal=self.mode == "causal",
            dropout_p=DROPOUT if self.mode == "bias + dropout" else 0.0,
        )


def least_bytes(inputs: Inputs) -> tuple[float, float]:
    """Forward and backward. Hidden causal scores need no reading."""
    scores = inputs.x.nbytes
    if inputs.causal:
        return 1.5 * scores, 2 * scores
    options = sum(tensor.nbytes for tensor in (inputs.hide, inputs.bias) if tensor is not None)
    return 2 * scores + options, 3 * scores


def _cells(shapes: list[Shape], dtype: torch.dtype) -> list[Cell]:
    return [
        Cell(mode, shape, dtype)
        for mode in MODES
        for shape in shapes
        if mode != "causal" or shape[2] == shape[3]
        if "bias" not in mode or shape[3] in BIASED_LENGTHS
    ]


def grid(dtype: torch.dtype = torch.bfloat16) -> list[Cell]:
    return _cells(GRID_SHAPES, dtype)


def between() -> list[Cell]:
    square: list[Shape] = [(max(1, 2**25 // k**2), 8, k, k) for k in BETWEEN_LENGTHS]
    long: list[Shape] = [(1, 4, 2**26 // k, k) for k in BETWEEN_LONG_LENGTHS]
    return _cells(square + long, torch.bfloat16)


def cpu_cells() -> list[Cell]:
    shapes: list[Shape] = [
        (128, 16, 64, 64),
        (16, 12, 197, 197),
        (4, 16, 512, 512),
        (1, 4, 2048, 2048),
    ]
    return [
        Cell(mode, shape, dtype)
        for dtype in (torch.float32, torch.bfloat16)
        for mode in ("masked", "causal")
        for shape in shapes
    ]
