"""The attention grids: shapes, inputs, and the work that each cell must do."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

TOKENS = 16384
WIDTH = 2048
DOCUMENT = 512
OPTIONS = ("causal dropout", "bias", "key padding", "documents")


@dataclass
class Inputs:
    """Ragged inputs have a batch of 1, which `offsets` cuts up."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    dropout_p: float = 0.0
    bias: Tensor | None = None
    hide: Tensor | None = None
    offsets: Tensor | None = None
    longest: int = 0
    shows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None  # ~hide, as a rule

    def leaves(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *([] if self.bias is None else [self.bias])]

    def flops(self) -> float:
        batch, queries, heads, size = self.q.shape
        pairs = batch * queries * self.k.shape[1]
        if self.offsets is not None:
            pairs = int(self.offsets.diff().long().square().sum())
        share = 0.5 if self.causal else 1.0
        if self.hide is not None:
            share = 1 - self.hide.float().mean().item()
        return 2 * pairs * heads * (size + self.v.shape[3]) * share

    def least_bytes(self) -> int:
        return 2 * self.q.nbytes + self.k.nbytes + self.v.nbytes


@dataclass(frozen=True)
class Cell:
    mode: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    value_size: int = 0
    dtype: torch.dtype = torch.bfloat16

    def label(self) -> str:
        size = f"{self.size}/{self.value_size}" if self.value_size else self.size
        heads = self.heads if self.heads == self.key_heads else f"{self.heads}/{self.key_heads}"
        dtype = (
            "" if self.dtype == torch.bfloat16 else f", {str(self.dtype).removeprefix('torch.')}"
        )
        return f"{self.mode}, D {size}, B {self.batch}, H {heads}, S {self.keys}{dtype}"

    def inputs(self, device: str) -> Inputs:
        torch.manual_seed(0)
        batch, queries, keys = self.batch, self.queries, self.keys
        offsets = None
        if self.mode.startswith("ragged"):
            lengths = torch.randint(keys // 32, keys + 1, (batch,))
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device)
            batch, queries, keys = 1, *[int(lengths.sum())] * 2

        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        inputs = Inputs(
            randn(batch, queries, self.heads, self.size),
            randn(batch, keys, self.key_heads, self.size),
            randn(batch, keys, self.key_heads, self.value_size or self.size),
            causal="causal" in self.mode,
            dropout_p=0.1 if "dropout" in self.mode else 0.0,
            offsets=offsets,
            longest=self.keys,
        )
        positions = torch.arange(keys, device=device)
        if self.mode == "bias":
            inputs.bias = randn(1, self.heads, queries, keys)
        elif self.mode == "key padding":
            used = torch.linspace(keys // 4, keys, batch, device=device).long()
            inputs.hide = positions >= used.view(batch, 1, 1, 1)
            inputs.shows = lambda b, h, i, j: j < used[b]
        elif self.mode == "documents":
            document = positions // DOCUMENT
            hide = (document != document[:, None]) | (positions > positions[:, None])
            inputs.hide = hide.repeat(batch, 1, 1, 1)
            inputs.shows = lambda b, h, i, j: (i // DOCUMENT == j // DOCUMENT) & (j <= i)
        return inputs


def _square(mode: str, size: int, length: int) -> Cell:
    return Cell(mode, TOKENS // length, length, length, WIDTH // size, WIDTH // size, size)


def gpu_grids() -> dict[str, list[Cell]]:
    modes, sizes = ("full", "causal"), (64, 128, 256)
    return {
        "dense": [_square(*c) for c in itertools.product(modes, sizes, (512, 2048, 8192, 16384))],
        "options": [_square(mode, size, 2048) for mode in OPTIONS for size in (64, 128)],
        "decode": [
            Cell("decode", b, 1, s, 32, 8, 128) for b, s in ((1, 32768), (8, 8192), (64, 4096))
        ],
        "ragged": [
            Cell(f"ragged {mode}", batch, most, most, WIDTH // size, WIDTH // size, size)
            for mode, size, (batch, most) in itertools.product(
                modes, (64, 128), ((64, 512), (8, 4096))
            )
        ],
        "other shapes": [
            *(Cell("causal", 4, 4096, 4096, 16, 16, size) for size in (80, 96)),
            Cell("causal", 4, 4096, 4096, 16, 16, 192, 128),
            *(Cell("causal", TOKENS // s, s, s, 32, 8, 128) for s in (1000, 3000, 5000)),
            Cell("causal", 4, 4096, 4096, 16, 16, 128, dtype=torch.float16),
        ],
    }


def cpu_cells() -> list[Cell]:
    shapes = ((16, 128, 128, 8, 8, 64), (2, 512, 512, 8, 8, 64), (1, 2048, 2048, 4, 4, 128))
    return [
        cell
        for dtype in (torch.float32, torch.bfloat16)
        for cell in (
            *(Cell(mode, *shape, 0, dtype) for mode in ("full", "causal") for shape in shapes),
            Cell("decode", 2, 1, 4096, 32, 8, 128, 0, dtype),
        )
    ]
