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
    calls: list[Callable[[], Tensor]]  # ours, then PyTorch's
    leaves: list[Tensor]


def _layer_cell(device: str, dtype: torch.dtype) -> Cell:
    tokens, width, classes = LAYERS[device]
    input, weight = (
        (torch.randn(rows, width, device=device, dtype=dtype) * width**-0.25).requires_grad_()
        for rows in (tokens, classes)
    )
    target = torch.randint(classes, (tokens,), device=device)
    return Cell(
        f"linear, {tokens} x {width} x {classes}",
        [
            lambda: warpmax.linear_cross_entropy(input, weight, target),
            lambda: cross_entropy(linear(input, weight).float(), target),
        ],
        [input, weight],
    )


def cells(device: str) -> Iterator[Cell]:
    """On the CPU the options run at the first shape alone."""
    for dtype in TYPES[device]:
        for tokens, classes in SHAPES[device]:
            logits = torch.randn(tokens, classes, device=device, dtype=dtype, requires_grad=True)
            target = torch.randint(classes, (tokens,), device=device)
            with_options = device == "cuda" or (tokens, classes) == SHAPES[device][0]
            for name, functions in list(FUNCTIONS.items())[: None if with_options else 2]:
                calls = [partial(function, logits, target) for function in functions]
                yield Cell(f"{name}, {tokens} x {classes}", [*calls], [logits])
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
    for ours, theirs in zip(*found, strict=True):
        error = (ours - theirs).float().norm() / theirs.float().norm()
        assert error < max(16 * torch.finfo(dtype).eps, 1e-4), f"{cell.label} differs"
    label = f"{cell.label}, {str(dtype).removeprefix('torch.')}"
    return {"cell": label, "forward": forward, "backward": backward}


def report(results: Record) -> str:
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
    results["cells"] = [measure(cell) for cell in cells(arguments.device)]
    save(arguments, f"loss_{arguments.device}", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
