"""Times softmax off the grid: very short and very long rows, other dimensions, rarer options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

SOFTCAP = 30.0
PEERS = ("eager", "torch.compile")
Function = Callable[..., Tensor]  # of x, and of the option's tensor if it has one


def _with_alibi(x: Tensor, slopes: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-1], device=x.device)
    distances = (positions - positions[:, None]).abs()
    return (x - slopes[:, None, None] * distances).softmax(-1).to(x.dtype)


# Ours and PyTorch's.
OPTIONS: dict[str, tuple[Function, Function]] = {
    "": (warpmax.softmax, partial(torch.softmax, dim=-1)),
    "`dim=1`": (partial(warpmax.softmax, dim=1), partial(torch.softmax, dim=1)),
    "fp32 result": (
        partial(warpmax.softmax, dtype=torch.float32),
        partial(torch.softmax, dim=-1, dtype=torch.float32),
    ),
    "softcap": (
        partial(warpmax.softmax, softcap=SOFTCAP),
        lambda x: (SOFTCAP * (x / SOFTCAP).tanh()).softmax(-1),
    ),
    "ALiBi": (lambda x, slopes: warpmax.softmax(x, alibi_slopes=slopes), _with_alibi),
    "bias with its gradient": (
        lambda x, bias: warpmax.softmax(x, bias=bias),
        lambda x, bias: (x + bias).softmax(-1),
    ),
}


@dataclass(frozen=True)
class Cell:
    shape: tuple[int, ...]
    option: str = ""
    dtype: torch.dtype = torch.bfloat16

    def label(self) -> str:
        parts = "x".join(map(str, self.shape)), self.option, "fp32" * (self.dtype == torch.float32)
        return ", ".join(filter(None, parts))

    def inputs(self) -> list[Tensor]:
        leaf = partial(torch.randn, device="cuda", dtype=self.dtype, requires_grad=True)
        if self.option == "ALiBi":
            return [leaf(self.shape), torch.rand(self.shape[1], device="cuda") / 64]
        shapes = [self.shape, (1, *self.shape[1:])] if "bias" in self.option else [self.shape]
        return [leaf(shape) for shape in shapes]

    def function(self, contender: str) -> Function:
        ours, plain = OPTIONS[self.option]
        if contender == "torch.compile":
            return timing.compiled(lambda *inputs: plain(*inputs))
        return ours if contender == "warpmax" else plain


CELLS = [
    Cell((2**25, 2)),
    Cell((2**23, 8), dtype=torch.float32),
    Cell((2**23, 16)),
    Cell((2**21, 49)),
    Cell((1, 151_936), dtype=torch.float32),
    Cell((64, 2**20)),
    Cell((16, 21, 512, 512), "`dim=1`"),
    Cell((32, 2048, 2048), "`dim=1`"),
    *(Cell((4, 16, 2048, 2048), option) for option in ("fp32 result", "softcap", "ALiBi")),
    Cell((16, 16, 1024, 1024), "bias with its gradient"),
]


def _passes(
    function: Function, inputs: list[Tensor]
) -> tuple[timing.Work, timing.Work, list[Tensor]]:
    """The forward pass, the backward pass, and what they give."""
    y = function(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    grad = inputs[0].detach().cos().to(y.dtype)
    backward = partial(torch.autograd.grad, y, leaves, grad, retain_graph=True)
    return partial(function, *inputs), backward, [y.detach(), *backward()]


def measure(cell: Cell, contenders: list[str], copy_rate: float) -> Record:
    torch.manual_seed(0)
    inputs = cell.inputs()
    wide = [t.detach().float().requires_grad_(t.requires_grad) for t in inputs]
    want = _passes(cell.function("eager"), wide)[2]
    seconds = {}
    for name in contenders:
        forward, backward, found = _passes(cell.function(name), inputs)
        for got, exact in zip(found, want, strict=True):
            error = (got - exact).norm() / exact.norm()
            assert error < max(8 * torch.finfo(cell.dtype).eps, 2e-5), f"{name} is wrong"
        seconds[name] = [timing.device_seconds(forward), timing.device_seconds(backward)]
    x, y = inputs[0].nbytes, found[0].nbytes
    limit = [(x + y) / copy_rate, (x + 2 * y) / copy_rate]
    return {"cell": cell.label(), "seconds": seconds, "limit": limit}


def report(results: Record) -> str:
    def row(record: Record) -> list[str]:
        seconds = record["seconds"]
        times = [
            " / ".join(f"{s * 1e6:.1f}" if s < 1e-4 else f"{s * 1e6:.0f}" for s in both)
            for both in seconds.values()
        ]
        pairs = zip(record["limit"], seconds["warpmax"], strict=True)
        return [record["cell"], *times, " / ".join(f"{100 * a / b:.0f}" for a, b in pairs)]

    header = ["Cell", *results["cells"][0]["seconds"], "Percent of the limit"]
    return (
        f"{results['machine']}. Copy rate {results['copy rate'] / 1e9:,.0f} GB/s.\n"
        "Microseconds, forward / backward; bf16 unless named.\n\n"
    ) + table(header, map(row, results["cells"]))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parse_for_gpu(parser)
    rate = timing.copy_rate()
    results: Record = {"machine": timing.machine("cuda"), "copy rate": rate}
    results["cells"] = [measure(cell, ["warpmax", *arguments.peers], rate) for cell in CELLS]
    save(arguments, "softmax_off_grid", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
