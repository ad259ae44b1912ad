"""The attention grids: shapes, inputs, and the work that each cell must do."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

TOKENS = 16384
WIDTH = 2048
DOCUMENT = 512
OPTIONS = ("causal dropout", "bias", "key padding", "documents")

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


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
    ranges: Tensor | None = None
    hide_blocks: Tensor | None = None
    block_size: tuple[int, int] | None = None
    offsets: Tensor | None = None
    longest: int = 0
    shows: Rule | None = None  # what the masks show, or where a float mask is 0, as a rule
    bias_is_mask: bool = False  # a float mask, which is not learned
    window: tuple[int, int] | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    deterministic: bool = False

    @property
    def learned_bias(self) -> Tensor | None:
        return None if self.bias_is_mask else self.bias

    def leaves(self) -> list[Tensor]:
        return [t for t in (self.q, self.k, self.v, self.learned_bias, self.sink) if t is not None]

    def require_grad(self, required: bool) -> None:
        for leaf in self.leaves():
            leaf.requires_grad_(required)

    def flops(self) -> float:
        batch, queries, heads, size = self.q.shape
        pairs = batch * queries * self.k.shape[1]
        if self.offsets is not None:
            pairs = int(self.offsets.diff().long().square().sum())
        share = 0.5 if self.causal else 1.0
        if self.hide is not None:
            share = 1 - self.hide.float().mean().item()
        return 2 * pairs * heads * (size + self.v.shape[3]) * share

    def least_bytes(self, backward: bool = False) -> int:
        """Each tensor moves once, but for padded keys and values, which need not be read."""
        out = self.q.nbytes // self.q.shape[3] * self.v.shape[3]
        keys = self.k.nbytes + self.v.nbytes
        if self.hide is not None and self.hide.shape[2] == 1:
            keys = round(keys * (1 - self.hide.float().mean().item()))
        masks = sum(t.nbytes for t in (self.bias, self.hide) if t is not None)
        gradients = out + sum(leaf.nbytes for leaf in self.leaves()) if backward else 0
        return self.q.nbytes + out + keys + masks + gradients


@dataclass(frozen=True)
class Cell:
    """`mode` names the options, which `inputs` looks for."""

    mode: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    value_size: int = 0
    dtype: torch.dtype = torch.bfloat16
    window: tuple[int, int] | None = None
    softcap: float | None = None

    def label(self) -> str:
        size = f"{self.size}/{self.value_size}" if self.value_size else self.size
        heads = self.heads if self.heads == self.key_heads else f"{self.heads}/{self.key_heads}"
        dtype = (
            "" if self.dtype == torch.bfloat16 else f", {str(self.dtype).removeprefix('torch.')}"
        )
        return f"{self.mode}, D {size}, B {self.batch}, H {heads}, S {self.keys}{dtype}"

    def description(self) -> str:
        """The label, with all that it leaves out."""
        parts = [self.label()]
        if self.queries != self.keys:
            parts.append(f"Sq {self.queries}")
        if self.window:
            parts.append(f"window {self.window}")
        if self.softcap:
            parts.append(f"softcap {self.softcap:g}")
        return ", ".join(parts)

    def shrunken(self) -> "Cell":
        """The same options at a size for the CPU."""
        key_heads = min(self.key_heads, 2)
        return replace(
            self,
            batch=min(self.batch, 2),
            queries=min(self.queries, 72),
            keys=min(self.keys, 72 if self.keys <= self.queries else 100),
            heads=key_heads * min(self.heads // self.key_heads, 2),
            key_heads=key_heads,
            window=self.window and (min(self.window[0], 20), min(self.window[1], 20)),
        )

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
            window=self.window,
            softcap=self.softcap,
            deterministic="deterministic" in self.mode,
        )
        if "bias" in self.mode:
            bias = randn(1, self.heads, queries, keys)
            inputs.bias = bias.float() if "fp32 bias" in self.mode else bias
        if "ALiBi" in self.mode:
            steps = torch.arange(1, self.heads + 1, device=device)
            inputs.alibi_slopes = torch.exp2(-8 * steps / self.heads)
        if "sink" in self.mode:
            inputs.sink = randn(self.heads).float()
        self.add_mask(inputs)
        return inputs

    def add_mask(self, inputs: Inputs) -> None:
        batch, queries, keys, device = self.batch, self.queries, self.keys, inputs.q.device
        positions = torch.arange(keys, device=device)
        used = torch.linspace(max(keys // 4, 1), keys, batch, device=device).long()
        padding = positions >= used.view(batch, 1, 1, 1)
        if "key padding" in self.mode:
            inputs.hide = padding
            inputs.shows = lambda b, h, i, j: j < used[b]
        elif "float mask" in self.mode:
            shift = keys - queries
            later = positions > torch.arange(shift, keys, device=device)[:, None]
            inputs.bias = inputs.q.new_zeros(batch, 1, queries, keys)
            inputs.bias.masked_fill_(padding | later, torch.finfo(self.dtype).min)
            inputs.bias_is_mask = True
            inputs.shows = lambda b, h, i, j: (j < used[b]) & (j <= i + shift)
        elif "bool mask" in self.mode:
            hide = (torch.rand(batch, 1, queries, keys, device=device) < 0.25) & (positions > 0)
            inputs.hide = hide
            inputs.shows = lambda b, h, i, j: ~hide[b, 0, i, j]
        elif "documents" in self.mode:
            document = positions // DOCUMENT
            hide = (document != document[:, None]) | (positions > positions[:, None])
            inputs.hide = hide.repeat(batch, 1, 1, 1)
            inputs.shows = lambda b, h, i, j: (i // DOCUMENT == j // DOCUMENT) & (j <= i)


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
