"""Times decoding from a paged cache against the memory limit, and what paging and batch
invariance cost a long forward pass."""

from functools import partial

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

HEADS, KEY_HEADS, SIZE = 32, 8, 128
PAGE_SIZES = (16, 256)
DECODING = {
    "64 of 4096": [4096] * 64,
    "64 from 64 to 8192": [64 + 8128 * n // 63 for n in range(64)],
    "One of 131,072 and 15 of 512": [131_072] + [512] * 15,
    "One of 32,768": [32_768],
}
PROMPTS = [(8, 2048), (2, 8192)]  # batch and tokens


def _tokens(*shape: int) -> Tensor:
    return torch.randn(*shape, SIZE, device="cuda", dtype=torch.bfloat16)


def _paged(lengths: list[int], page_size: int) -> dict[str, Tensor]:
    """A cache of just the pages in use, shuffled."""
    counts = [-(-length // page_size) for length in lengths]
    rows = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return {
        "k_cache": _tokens(sum(counts), page_size, KEY_HEADS),
        "v_cache": _tokens(sum(counts), page_size, KEY_HEADS),
        "lengths": torch.tensor(lengths, dtype=torch.int32, device="cuda"),
        "page_table": torch.nn.utils.rnn.pad_sequence(list(rows), True, -1).cuda(),
    }


def _gathered(cache: dict[str, Tensor], sequence: int) -> list[Tensor]:
    pages, length = cache["page_table"][sequence], int(cache["lengths"][sequence])
    return [cache[name][pages].flatten(0, 1)[:length] for name in ("k_cache", "v_cache")]


def _check(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """One sequence's last row, against float64."""
    scores = torch.einsum("hgd,khd->hgk", q[-1].view(KEY_HEADS, -1, SIZE).double(), k.double())
    want = torch.einsum("hgk,khd->hgd", (scores * SIZE**-0.5).softmax(-1), v.double()).flatten(0, 1)
    assert (out[-1] - want).norm() < 2**-7 * want.norm(), "warpmax is wrong"


def measure_decoding(name: str, page_size: int, copy_rate: float) -> Record:
    lengths = DECODING[name]
    q, cache = _tokens(len(lengths), 1, HEADS), _paged(lengths, page_size)
    seconds = []
    for invariant in (False, True):
        step = partial(warpmax.attention_cached, q, **cache, batch_invariant=invariant)  # type: ignore[arg-type]
        for sequence in (0, -1):
            _check(step()[sequence], q[sequence], *_gathered(cache, sequence))
        seconds.append(timing.device_seconds(step))
    limit = 2 * sum(lengths) * KEY_HEADS * SIZE * q.element_size() / copy_rate
    return {"cell": name, "page size": page_size, "seconds": seconds, "limit": limit}


def measure_prompt(batch: int, length: int) -> Record:
    q, caches = _tokens(batch, length, HEADS), [_paged([length] * batch, n) for n in PAGE_SIZES]
    pairs = [_gathered(caches[0], sequence) for sequence in range(batch)]
    k, v = (torch.stack(tokens) for tokens in zip(*pairs, strict=True))
    seconds = []
    for invariant in (False, True):
        dense = partial(warpmax.attention, q, k, v, causal=True, batch_invariant=invariant)
        _check(dense()[0], q[0], k[0], v[0])
        seconds.append(timing.rested_seconds(dense))
    for cache in caches:
        paged = partial(warpmax.attention_cached, q, **cache)  # type: ignore[arg-type]
        _check(paged()[0], q[0], *_gathered(cache, 0))
        seconds.append(timing.rested_seconds(paged))
    return {"cell": f"{batch} of {length}", "seconds": seconds}


def report(results: Record) -> str:
    def times(record: Record, best: float) -> list[str]:
        return [f"{s * 1e6:.0f} ({100 * best / s:.0f}%)" for s in record["seconds"]]

    decoding = table(
        ["Lengths", "Page size", "Decoding", "Batch-invariant"],
        ([r["cell"], r["page size"], *times(r, r["limit"])] for r in results["decoding"]),
    )
    prompts = table(
        ["Prompts", "`attention`", "Batch-invariant", *(f"Pages of {n}" for n in PAGE_SIZES)],
        ([r["cell"], *times(r, r["seconds"][0])] for r in results["prompts"]),
    )
    return (
        f"{results['machine']}. Copy rate {results['copy rate'] / 1e9:,.0f} GB/s.\n"
        f"Microseconds, and the share of the memory limit.\n\n{decoding}\n"
        f"Microseconds of a causal forward pass, and the share of `attention`'s rate.\n\n{prompts}"
    )


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))
    torch.manual_seed(0)
    rate = timing.copy_rate()
    results: Record = {
        "machine": timing.machine("cuda"),
        "copy rate": rate,
        "decoding": [measure_decoding(name, n, rate) for name in DECODING for n in PAGE_SIZES],
        "prompts": [measure_prompt(*shape) for shape in PROMPTS],
    }
    save(arguments, "attention_cache_cuda", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
