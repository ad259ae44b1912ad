"""Checks, then times, long irregular masks beside FlexAttention, and their growth with length."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.attention import measuring
from benchmarks.attention.cells import Cell, Inputs, Rule
from benchmarks.attention.contenders import FLEX, GPU_CONTENDERS
from benchmarks.results import Record, argument_parser, save, table

TOKENS = 32768  # which the masks' own lengths are given for
BLOCK = 128
DOCUMENT = 4096
REST_SECONDS = 0.1

RANDOM_BLOCKS = "A random fifth of the blocks of 128"
MANY_DOCUMENTS = "Causal documents of about 4k"


def _document_ids(tokens: int, documents: int, device: torch.device) -> Tensor:
    starts = torch.randint(tokens, (documents - 1,)).sort().values
    return torch.bucketize(torch.arange(tokens), starts, right=True).to(device)


def rules(tokens: int, device: torch.device) -> dict[str, Rule]:
    """As FlexAttention takes them."""
    ids = _document_ids(tokens, 8, device)
    prompt, answer, window, image = (n * tokens // TOKENS for n in (8000, 2064, 4096, 1030))
    return {
        "Eight causal documents of random lengths": lambda b, h, i, j: (
            (ids[i] == ids[j]) & (j <= i)
        ),
        "A prompt of 8000 shared by answers of 2064": lambda b, h, i, j: (
            ((j < prompt) | ((i - prompt) // answer == (j - prompt) // answer)) & (j <= i)
        ),
        "Four sink tokens and a window of 4096": lambda b, h, i, j: (
            ((j < 4) | (i - j < window)) & (j <= i)
        ),
        "Causal, every other run of 1030 an image that sees itself": lambda b, h, i, j: (
            (j <= i) | ((i // image == j // image) & (i // image % 2 == 1))
        ),
    }


@dataclass(frozen=True)
class MaskedCell(Cell):
    mask: str = ""

    def add_mask(self, inputs: Inputs) -> None:
        tokens, device = self.keys, inputs.q.device
        if self.mask == RANDOM_BLOCKS:
            hidden = torch.rand(tokens // BLOCK, tokens // BLOCK, device=device) > 0.2
            hidden.fill_diagonal_(False)  # so that every row sees something
            inputs.hide_blocks, inputs.block_size = hidden, (BLOCK, BLOCK)
            inputs.shows = lambda b, h, i, j: ~hidden[i // BLOCK, j // BLOCK]
        elif self.mask == MANY_DOCUMENTS:
            ids = _document_ids(tokens, max(tokens // DOCUMENT, 1), device)
            inputs.ranges, inputs.causal = warpmax.masks.documents(ids[None]), True
        elif self.mask:
            inputs.shows = rules(tokens, device)[self.mask]
            make = warpmax.masks.from_function
            inputs.ranges = make(inputs.shows, None, None, tokens, tokens, device)


def visible_share(inputs: Inputs) -> float:
    if inputs.hide_blocks is not None:
        return 1 - inputs.hide_blocks.float().mean().item()
    assert inputs.ranges is not None
    return inputs.ranges.diff().sum().item() / inputs.k.shape[1] ** 2


def extra_bytes(inputs: Inputs, direction: str) -> int:
    """The peak memory of a call beyond its inputs and its results."""
    inputs.require_grad(direction == "backward")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call = GPU_CONTENDERS["warpmax"](inputs)
    assert call is not None
    results = [call()]
    if direction == "backward":
        results += torch.autograd.grad(results[0], inputs.leaves(), inputs.q.detach())
    return int(torch.cuda.max_memory_allocated() - before - sum(t.nbytes for t in results))


def _microseconds(record: Record, name: str) -> str:
    return f"{record['seconds'][name] * 1e6:.0f}" if name in record["seconds"] else ""


def mask_table(records: list[Record]) -> str:
    unmasked = {r["direction"]: r["seconds"].get("warpmax") for r in records if "share" not in r}
    rows = []
    for record in (record for record in records if "share" in record):
        ours, flex = map(record["seconds"].get, ("warpmax", FLEX))
        whole = unmasked[record["direction"]]
        rate = f"{whole * record['share'] / ours:.2f}" if ours and whole else ""
        gain = f"{flex / ours:.2f}" if ours and flex else ""
        times = (_microseconds(record, name) for name in ("warpmax", FLEX))
        rows.append([record["name"], record["direction"], *times, rate, gain])
    header = ["Mask", "Pass", "warpmax, µs", f"{FLEX}, µs", "Of the unmasked rate", "Speed-up"]
    return table(header, rows)


def growth_table(records: list[Record]) -> str:
    rows = [
        [f"{r['tokens']:,}", r["direction"], _microseconds(r, "warpmax"), r.get("extra MiB", "")]
        for r in records
    ]
    return table(["Tokens", "Pass", "warpmax, µs", "Extra memory, MiB"], rows)


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--no-flex", action="store_true", help=f"leave out {FLEX}")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    timer = measuring.quick_timer(device, REST_SECONDS)

    def measure(cell: MaskedCell, names: list[str]) -> list[Record]:
        contenders = {name: GPU_CONTENDERS[name] for name in names}
        found = measuring.measure(cell, contenders, device, timer)
        for record in found:
            record["name"] = cell.mask or "No mask"
            measuring.show(record)
        return found

    tokens, heads = (TOKENS, 16) if on_gpu else (512, 1)
    cell = partial(MaskedCell, "full", 1, tokens, tokens, heads, heads, 128)
    peers = [FLEX] if on_gpu and not arguments.no_flex else []
    masks = measure(cell(), ["warpmax"])
    for mask in (*rules(tokens, torch.device("cpu")), RANDOM_BLOCKS):
        share = visible_share(cell(mask=mask).inputs(device))
        masks += [r | {"share": share} for r in measure(cell(mask=mask), ["warpmax", *peers])]

    growth: list[Record] = []
    for tokens in (2**17, 2**20) if on_gpu else (256, 512):
        long = MaskedCell("full", 1, tokens, tokens, 4, 4, 128, mask=MANY_DOCUMENTS)
        growth += [record | {"tokens": tokens} for record in measure(long, ["warpmax"])]
        for record in growth[-2:] if on_gpu else []:
            record["extra MiB"] = round(
                extra_bytes(long.inputs(device), record["direction"]) / 2**20
            )

    machine = timing.machine(device)
    tables = f"{machine}.\n\n{mask_table(masks)}\n{growth_table(growth)}"
    arguments.no_docs |= not peers  # the manual shows whole runs on a GPU
    results = {"machine": machine, "records": masks + growth}
    save(arguments, f"attention_masks_{device}", results, tables)
    print(f"\n{tables}")
    return int(bool(measuring.failures(masks + growth)))


if __name__ == "__main__":
    raise SystemExit(main())
