"""Times PyTorch's own calls with the switch forced on and off, on both sides of its speed rules."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

# Batch, heads, key heads, queries, keys, head size, and an option.
ATTENTION = [
    (256, 12, 12, 197, 197, 64, ""),
    (16, 12, 12, 197, 197, 64, ""),
    (16, 12, 12, 192, 192, 128, "causal"),
    (64, 16, 16, 256, 256, 72, ""),
    (32, 8, 8, 257, 257, 256, ""),
    (32, 12, 12, 512, 512, 64, "padding"),
    (32, 16, 16, 512, 512, 128, "causal"),
    (32, 8, 8, 512, 512, 256, "causal"),
    (64, 12, 12, 197, 197, 64, "bias"),
    (8, 12, 12, 1024, 1024, 64, "dropout"),
    (8, 8, 8, 4096, 4096, 40, ""),
    (1, 24, 24, 4608, 4608, 128, ""),
    (2, 32, 8, 4096, 4096, 128, "causal"),
    (24, 12, 12, 4096, 256, 128, ""),
    (1, 28, 4, 2048, 2048, 128, "causal"),
    (1024, 4, 4, 49, 49, 32, "bias"),
    (4096, 4, 4, 49, 49, 32, "bias"),
    (2048, 8, 8, 16, 16, 64, ""),
    (192, 12, 12, 128, 128, 64, ""),
    (128, 8, 8, 130, 130, 128, "causal"),
    (4, 16, 16, 4096, 4096, 32, ""),
    (64, 8, 8, 256, 256, 160, ""),
    (1, 8, 1, 2048, 2048, 128, "causal"),
    (1, 1, 1, 4096, 4096, 512, ""),
    (1, 8, 2, 4096, 4096, 512, "causal"),
    (16, 4, 4, 512, 512, 320, ""),
]
FP32_ATTENTION = [
    (32, 12, 12, 512, 512, 64, "padding"),
    (192, 12, 12, 128, 128, 64, "causal"),
    (160, 12, 12, 197, 197, 64, "bias"),
    (8, 12, 12, 1024, 1024, 64, "dropout"),
    (1, 8, 8, 4096, 4096, 40, ""),
    (16, 8, 8, 1024, 1024, 32, ""),
    (64, 8, 8, 1024, 1024, 8, ""),
    (4096, 3, 3, 49, 49, 32, "bias"),
    (2048, 8, 8, 16, 16, 64, ""),
    (128, 8, 8, 130, 130, 128, "causal"),
    (4, 8, 8, 2048, 2048, 256, "causal"),
    (2, 16, 16, 2048, 2048, 128, "causal"),
    (1, 16, 8, 2048, 2048, 128, "causal"),
    (64, 16, 16, 256, 256, 72, ""),
]
TYPES = (torch.bfloat16, torch.float32)
# Rows and their length.
SOFTMAX = [(2**18, 64), (2**17, 197), (2**14, 1024), (2048, 131072), (2**21, 8)]
LOG_SOFTMAX = [(2**20, 64), (2**16, 1024), (2048, 32768), (2**14, 1024)]
LOSSES = [(2**18 + 2**13, 1000), (5376, 50257), (1344, 50257)]

Cell = tuple[str, Callable[[], Tensor], list[Tensor]]


def _leaf(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def attention_cells(
    shapes: Sequence[tuple[int, int, int, int, int, int, str]], dtype: torch.dtype
) -> Iterator[Cell]:
    for batch, heads, key_heads, queries, keys, size, option in shapes:
        sides = (queries, heads), (keys, key_heads), (keys, key_heads)
        leaves = [_leaf(batch, *side, size, dtype=dtype) for side in sides]
        q, k, v = (leaf.transpose(1, 2) for leaf in leaves)
        mask = None
        if option == "padding":
            used = torch.linspace(keys // 4, keys, batch, device="cuda")
            mask = torch.arange(keys, device="cuda") < used.view(batch, 1, 1, 1)
        elif option == "bias":
            leaves.append(mask := _leaf(1, heads, queries, keys, dtype=dtype))
        rest = mask, 0.1 * (option == "dropout"), option == "causal"
        call = partial(scaled_dot_product_attention, q, k, v, *rest, enable_gqa=heads > key_heads)
        label = f"B {batch}, H {heads}/{key_heads}, S {queries}/{keys}, D {size}"
        label += ", float32" * (dtype == torch.float32)
        yield f"{option or 'full'}, {label}", call, leaves


def softmax_cells() -> Iterator[Cell]:
    functions: list[tuple[str, Callable[..., Tensor], list[tuple[int, int]]]] = [
        ("softmax", partial(torch.softmax, dim=-1), SOFTMAX),
        ("log_softmax", partial(torch.log_softmax, dim=-1), LOG_SOFTMAX),
        ("loss", cross_entropy, LOSSES),
        ("smoothed loss", partial(cross_entropy, label_smoothing=0.1), LOSSES[1:2]),
    ]
    for name, function, shapes in functions:
        for (rows, keys), dtype in product(shapes, TYPES):
            x = _leaf(rows, keys, dtype=dtype)
            targets = [torch.randint(keys, (rows,), device="cuda")] if "loss" in name else []
            label = f"{name}, {rows:,} rows of {keys:,}, {str(dtype).removeprefix('torch.')}"
            yield label, partial(function, x, *targets), [x]


def measure(label: str, call: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Record:
    want = call().detach()
    with warpmax.enable(force=True):
        error = (call() - want).float().norm() / want.float().norm()
    assert "dropout" in label or error < max(2 * torch.finfo(want.dtype).eps, 2e-5), (
        f"{label} differs"
    )
    with warpmax.enable() as switch:
        call()
    forced = partial(warpmax.enable, force=True)
    with torch.no_grad():
        forward = timing.off_and_on(call, 10, forced)
    both = timing.off_and_on(lambda: torch.autograd.grad(call(), leaves, want), 10, forced)
    return {"cell": label, "taken": bool(switch.served), "forward": forward, "both": both}


def left_calls() -> Record:
    """Seconds before any switch, and with one that leaves the call."""
    q = torch.randn(1, 2, 8, 64, device="cuda", dtype=torch.bfloat16)
    works: dict[str, timing.Work] = {
        "scaled_dot_product_attention": partial(scaled_dot_product_attention, q, q, q),
        "softmax": partial(q.softmax, -1),
    }
    before = {name: timing.wall_seconds(work, 1000) for name, work in works.items()}
    with warpmax.enable():
        return {name: [before[name], timing.wall_seconds(works[name], 1000)] for name in works}


def report(results: Record) -> str:
    def columns(off: float, on: float) -> list[str]:
        return [f"{off * 1e6:.0f}", f"{off / on:.2f}"]

    passes = ["Forward, µs", "Times as fast", "Both passes, µs", "Times as fast"]
    rows = (
        [r["cell"], "yes" if r["taken"] else "no", *columns(*r["forward"]), *columns(*r["both"])]
        for r in results["cells"]
    )
    left = ([name, *(f"{s * 1e6:.1f}" for s in both)] for name, both in results["left"].items())
    return "\n".join(
        [
            f"Measured on {results['machine']}.\n",
            table(["Cell", "Taken", *passes], rows),
            table(["A tiny call that is left, µs", "No switch", "Switch"], left),
        ]
    )


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))
    results: Record = {"machine": timing.machine("cuda"), "left": left_calls()}
    attention = map(attention_cells, (ATTENTION, FP32_ATTENTION), TYPES)
    results["cells"] = [measure(*cell) for cell in chain(*attention, softmax_cells())]
    save(arguments, "switch_cuda", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
