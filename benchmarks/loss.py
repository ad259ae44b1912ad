"""Times `log_softmax` and the losses against PyTorch's, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, save, table
from warpmax._loss import Reduction

# Tokens and classes.
SHAPES = {
    "cuda": [(16384, 50257), (8192, 151936), (4096, 262144)],
    "cpu": [(256, 50257), (64, 151936), (4096, 1000), (64, 10)],
}
# Tokens, width and classes.
LAYERS = {"cuda": (8192, 4096, 131072), "cpu": (1024, 256, 32768)}
TYPES = {"cuda": [torch.bfloat16], "cpu": [torch.bfloat16, torch.float32]}
SOFTCAP, SMOOTHING, Z_LOSS = 30.0, 0.1, 1e-4


def _with_z_loss(logits: Tensor, target: Tensor) -> Tensor:
    wide = logits.float()
    return cross_entropy(wide, target) + Z_LOSS * wide.logsumexp(-1).square().mean()


def _with_entropy(logits: Tensor, target: Tensor) -> Tensor:
    logs = logits.float().log_softmax(-1)
    return torch.stack([logs.gather(-1, target[:, None])[:, 0], -(logs.exp() * logs).sum(-1)])


Function = Callable[[Tensor, Tensor], Tensor]
# Ours and PyTorch's, whose losses need fp32 logits to be as exact.
FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "loss": (warpmax.cross_entropy, lambda x, target: cross_entropy(x.float(), target)),
    "log_softmax": (lambda x, _: warpmax.log_softmax(x), lambda x, _: x.log_softmax(-1)),
    "smoothing": (
        partial(warpmax.cross_entropy, label_smoothing=SMOOTHING),
        lambda x, target: cross_entropy(x.float(), target, label_smoothing=SMOOTHING),
    ),
    "z-loss": (partial(warpmax.cross_entropy, z_loss=Z_LOSS), _with_z_loss),
    "softcap": (
        partial(warpmax.cross_entropy, softcap=SOFTCAP),
        lambda x, target: cross_entropy(SOFTCAP * (x.float() / SOFTCAP).tanh(), target),
    ),
    "entropy": (
        lambda x, target: torch.stack(warpmax.log_probs(x, target, return_entropy=True)),
        _with_entropy,
    ),
}


class Cell(NamedTuple):
    label: str
    calls: list[Callable[[], Tensor]]  # ours, PyTorch's, and maybe that compiled
    leaves: list[Tensor]


def _layer(device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    tokens, width, classes = LAYERS[device]
    input, weight = (
        (torch.randn(rows, width, device=device, dtype=dtype) * width**-0.25).requires_grad_()
        for rows in (tokens, classes)
    )
    return input, weight, torch.randint(classes, (tokens,), device=device)


def _layer_cell(device: str, dtype: torch.dtype) -> Cell:
    input, weight, target = _layer(device, dtype)
    return Cell(
        "linear, {} x {} x {}".format(*LAYERS[device]),
        [
            lambda: warpmax.linear_cross_entropy(input, weight, target),
            lambda: cross_entropy(linear(input, weight).float(), target),
        ],
        [input, weight],
    )


def cells(device: str, compiles: bool) -> Iterator[Cell]:
    """On the CPU the options run at the first shape alone."""
    for dtype in TYPES[device]:
        for tokens, classes in SHAPES[device]:
            logits = torch.randn(tokens, classes, device=device, dtype=dtype, requires_grad=True)
            target = torch.randint(classes, (tokens,), device=device)
            with_options = device == "cuda" or (tokens, classes) == SHAPES[device][0]
            for name, functions in list(FUNCTIONS.items())[: None if with_options else 2]:
                calls = [partial(function, logits, target) for function in functions]
                if compiles and name == "loss":
                    calls.append(partial(timing.compiled(functions[1]), logits, target))
                yield Cell(f"{name}, {tokens} x {classes}", [*calls], [logits])
    if device == "cpu":
        yield _layer_cell(device, TYPES[device][-1])


def measure(cell: Cell) -> Record:
    seconds = timing.seconds_on(cell.leaves[0])
    forward, backward, found = [], [], []
    for call in cell.calls:
        forward.append(seconds(call))
        result = call()
        grad = result.detach().cos()
        gradients = partial(torch.autograd.grad, result, cell.leaves, grad, retain_graph=True)
        backward.append(seconds(gradients))
        found.append((result.detach(), gradients()[-1]))
    dtype = cell.leaves[0].dtype
    for ours, theirs, *_ in zip(*found, strict=True):
        error = (ours - theirs).float().norm() / theirs.float().norm()
        assert error < max(16 * torch.finfo(dtype).eps, 1e-4), f"{cell.label} differs"
    label = f"{cell.label}, {str(dtype).removeprefix('torch.')}"
    # The logits are read in each pass, and their gradient written; so is log_softmax's y.
    passes = (2, 3) if cell.label.startswith("log_softmax") else (1, 2)
    least_bytes = [count * cell.leaves[0].nbytes for count in passes]
    return {"cell": label, "forward": forward, "backward": backward, "least bytes": least_bytes}


def measure_layer(reduction: Reduction) -> Record:
    """Both passes of `linear_cross_entropy` on a GPU, beside the products that they need."""
    input, weight, target = _layer("cuda", TYPES["cuda"][0])

    def both_passes() -> tuple[Tensor, ...]:
        loss = warpmax.linear_cross_entropy(input, weight, target, reduction=reduction)
        return torch.autograd.grad(loss.sum(), (input, weight))

    plain = cross_entropy(linear(input, weight).float(), target, reduction=reduction).sum()
    for ours, theirs in zip(
        both_passes(), torch.autograd.grad(plain, (input, weight)), strict=True
    ):
        assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm(), "linear differs"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(gradient.nbytes + 4 * gradient.numel() for gradient in both_passes())
    extra_bytes = torch.cuda.max_memory_allocated() - before - gradients

    with torch.no_grad():
        grad = linear(input, weight)  # any numbers of that shape

    @torch.no_grad()
    def products() -> None:
        for _ in range(2 if reduction == "none" else 1):
            linear(input, weight)
        grad @ weight
        grad.T @ input

    seconds = timing.wall_seconds_in_turn([both_passes, products], calls=2, rounds=5)
    return {"reduction": reduction, "seconds": seconds, "extra bytes": extra_bytes}


def gpu_report(results: Record) -> str:
    def row(record: Record) -> list[str]:
        pairs = list(zip(record["forward"], record["backward"], strict=True))
        times = [" / ".join(f"{seconds * 1e6:.0f}" for seconds in pair) for pair in pairs]
        limits = zip(record["least bytes"], pairs[0], strict=True)
        shares = " / ".join(f"{100 * size / results['copy rate'] / s:.0f}" for size, s in limits)
        return [record["cell"].removesuffix(", bfloat16"), *[*times, ""][:3], shares]

    def layer_row(record: Record) -> list[str]:
        ours, products = record["seconds"]
        figures = ours * 1e3, products * 1e3, ours / products, record["extra bytes"] / 2**30
        return [f'`"{record["reduction"]}"`', *(f"{figure:.2f}" for figure in figures)]

    header = ["Cell", "warpmax", "eager", "torch.compile", "Percent of the limit"]
    layer_header = ["Reduction", "Both passes, ms", "Bare products, ms", "Ratio", "Extra GiB"]
    return "\n".join(
        [
            f"{results['machine']}. Copy rate {results['copy rate'] / 1e9:,.0f} GB/s.",
            "Microseconds in bf16, forward / backward.\n",
            table(header, map(row, results["cells"])),
            "`linear_cross_entropy` at {} x {} x {}:\n".format(*LAYERS["cuda"]),
            table(layer_header, map(layer_row, results["layers"])),
        ]
    )


def cpu_report(results: Record) -> str:
    def row(record: Record) -> list[str]:
        forward, backward = record["forward"], record["backward"]
        times = [f"{seconds * 1e3:.3g}" for seconds in (*forward, *backward)]
        ratio = (forward[1] + backward[1]) / (forward[0] + backward[0])
        return [record["cell"], *times, f"{ratio:.2f}"]

    header = ["Cell", "Forward, ms", "PyTorch", "Backward, ms", "PyTorch", "Both, times as fast"]
    return f"Measured on {results['machine']}.\n\n" + table(header, map(row, results["cells"]))


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    results: Record = {"machine": timing.machine(arguments.device)}
    on_gpu = arguments.device == "cuda"
    if on_gpu:
        results["copy rate"] = timing.copy_rate()
    results["cells"] = [measure(cell) for cell in cells(arguments.device, compiles=on_gpu)]
    if on_gpu:
        results["layers"] = [measure_layer("mean"), measure_layer("none")]
    tables = gpu_report(results) if on_gpu else cpu_report(results)
    save(arguments, f"loss_{arguments.device}", results, tables)
    print(tables)


if __name__ == "__main__":
    main()
