"""Trains one small GPT on `torch.softmax`, `warpmax.softmax` and `warpmax.attention`.

The two warpmax runs also use the fused loss. The text is Python's language reference, which comes
with the interpreter.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import warpmax
from warpmax import _build_info

# Takes q, k and v, each [batch, tokens, heads, size].
CausalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
BYTE_VALUES = 256


def with_warpmax_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return warpmax.attention(q, k, v, causal=True)


def with_warpmax_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    probs = warpmax.softmax(scores, scale=q.shape[-1] ** -0.5, causal=True)
    return torch.einsum("bhqk,bkhd->bqhd", probs, v)


def with_torch_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    probs = torch.softmax(scores.masked_fill(future, -torch.inf), -1, dtype=scores.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", probs, v)


def torch_loss(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


VARIANTS: dict[str, tuple[CausalAttention, Loss]] = {
    "torch.softmax": (with_torch_softmax, torch_loss),
    "warpmax.softmax": (with_warpmax_softmax, warpmax.cross_entropy),
    "warpmax.attention": (with_warpmax_attention, warpmax.cross_entropy),
}


@dataclass(frozen=True)
class Settings:
    device: str
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    steps: int


class Block(nn.Module):
    def __init__(self, settings: Settings, attention: CausalAttention) -> None:
        super().__init__()
        width = settings.width
        self.heads, self.attention = settings.heads, attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.merge(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, settings: Settings, attention: CausalAttention) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, settings.width)
        self.positions = nn.Parameter(torch.randn(settings.context, settings.width))
        self.body = nn.Sequential(
            *(Block(settings, attention) for _ in range(settings.layers)),
            nn.LayerNorm(settings.width),
            nn.Linear(settings.width, BYTE_VALUES),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.tokens(tokens) + self.positions)


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: float
    peak_bytes: int


def train(name: str, settings: Settings) -> Run:
    attention, find_loss = VARIANTS[name]
    torch.manual_seed(0)
    on_gpu = settings.device == "cuda"
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    passages = text.to(settings.device).long().unfold(0, settings.context + 1, 1)
    model = GPT(settings, attention).to(settings.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    losses: list[float] = []
    for step in range(settings.steps):
        batch = passages[torch.randint(len(passages), (settings.batch,))]
        with torch.autocast(settings.device, torch.bfloat16, enabled=on_gpu):
            loss = find_loss(model(batch[:, :-1]), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 0:
            start = time.perf_counter()  # the first step loads libraries
        if (step + 1) % max(settings.steps // 5, 1) == 0:
            print(f"{name}: step {step + 1} of {settings.steps}, loss {losses[-1]:.4f}", flush=True)

    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if on_gpu else process_peak
    return Run(losses, time.perf_counter() - start, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps got {steps}; it takes 1 or more")

    if not _build_info.WITH_CUDA:
        print("This build of warpmax is CPU-only.")
    if _build_info.WITH_CUDA and torch.cuda.is_available():
        settings = Settings(
            "cuda", layers=4, width=512, heads=8, context=2048, batch=8, steps=steps
        )
        print(f"Training on {torch.cuda.get_device_name()} in bf16: {settings}", flush=True)
    else:
        settings = Settings("cpu", layers=2, width=128, heads=4, context=512, batch=4, steps=steps)
        print(f"Training on the CPU in fp32: {settings}", flush=True)

    runs = {}
    for name in VARIANTS:
        # A process each, so that each has its own peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, settings).result()

    rows: dict[str, Callable[[Run], str]] = {
        "first loss": lambda run: f"{run.losses[0]:.4f}",
        "last loss": lambda run: f"{run.losses[-1]:.4f}",
        "time": lambda run: f"{run.seconds:.2f} s",
        "peak memory": lambda run: f"{run.peak_bytes / 2**20:,.0f} MiB",
    }
    print(f"\n{'':12}" + "".join(f"{name:>19}" for name in runs))
    for title, entry in rows.items():
        print(f"{title:12}" + "".join(f"{entry(run):>19}" for run in runs.values()))
    by_step = zip(*(run.losses for run in runs.values()), strict=True)
    print(f"largest difference in loss at any step: {max(max(s) - min(s) for s in by_step):.2e}")


if __name__ == "__main__":
    main()
