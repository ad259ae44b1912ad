"""Times on models' shapes, on random ones and under contention, as Markdown."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from benchmarks.attention.contenders import FLASH_2, OURS, SM80
from benchmarks.attention.measuring import DIRECTIONS, failures
from benchmarks.results import Record, table

CLIFF = 0.9


def _best_peer(record: Record) -> str | None:
    seconds = record["seconds"]
    return min((name for name in seconds if name not in OURS), key=seconds.get, default=None)


def _speedup(record: Record, ours: str, peer: str | None) -> float | None:
    seconds = record["seconds"]
    return seconds[peer] / seconds[ours] if ours in seconds and peer in seconds else None


def _lead(record: Record) -> float | None:
    return _speedup(record, "warpmax", _best_peer(record))


def _sm80_lead(record: Record) -> float | None:
    return _speedup(record, SM80, FLASH_2)


def _time(record: Record, name: str | None) -> str:
    if name in record["errors"]:
        return "fails"
    return f"{record['seconds'][name] * 1e6:,.1f}" if name in record["seconds"] else ""


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _means(records: Sequence[Record], lead: Callable[[Record], float | None]) -> list[str]:
    """For each direction, and for both."""
    groups = [[r for r in records if r["direction"] == d] for d in DIRECTIONS] + [list(records)]
    ratios = [[ratio for r in group if (ratio := lead(r))] for group in groups]
    return [f"{geometric_mean(own):.2f} over {len(own)}" if own else "" for own in ratios]


def _filled_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns of contenders that did not run."""
    kept = [i for i in range(len(header)) if any(row[i] for row in rows)]
    return table([header[i] for i in kept], ([row[i] for i in kept] for row in rows)) * bool(rows)


def _means_table(rows: Sequence[Sequence[str]]) -> str:
    header = ["Geometric mean of the speed-ups", "Forward", "Backward", "Both"]
    return _filled_table(header, [row for row in rows if row[-1]])


def _join(records: Sequence[Record], *parts: str) -> str:
    failed = "".join(f"- {line}\n" for line in failures(records))
    failed = failed and f"Failures: {len(failures(records))}.\n\n{failed}"
    return "\n".join(part for part in (*parts, failed) if part)


def _model_row(record: Record, copy_rate: float | None) -> list[str]:
    peer, ours = _best_peer(record), record["seconds"].get("warpmax")
    return [
        record["name"],
        record["cell"],
        record["direction"],
        _time(record, "warpmax"),
        _time(record, peer),
        peer or "",
        _ratio(_lead(record)),
        _time(record, SM80),
        _time(record, FLASH_2) if FLASH_2 in record["seconds"] else "",
        _ratio(_sm80_lead(record)),
        f"{100 * record['bytes'] / copy_rate / ours:.0f}" if copy_rate and ours else "",
    ]


def model_tables(results: Record) -> str:
    records, rate = results["records"], results["copy rate"]
    copied = f", which copied {rate / 1e9:,.0f} GB/s" if rate else ""
    header = ["Model", "Cell", "Pass", "warpmax", "PyTorch's best", "Which is", "Speed-up"]
    header += [SM80, FLASH_2, "sm80's speed-up", "% of the memory limit"]
    leads = sorted((lead, r["name"], r["direction"]) for r in records if (lead := _lead(r)))
    lost = "; ".join(f"{name}, {way} ({lead:.3f})" for lead, name, way in leads if lead < 1)
    means = [
        [
            f"warpmax over PyTorch's best, {kind}",
            *_means([r for r in records if r["kind"] == kind], _lead),
        ]
        for kind in dict.fromkeys(record["kind"] for record in records)
    ]
    means.append([f"{SM80} over {FLASH_2}", *_means(records, _sm80_lead)])
    return _join(
        records,
        f"Measured on {results['machine']}{copied}. Times are in microseconds.\n",
        _filled_table(header, [_model_row(record, rate) for record in records]),
        _means_table(means),
        f"Slower than PyTorch's best: {lost or 'none'}.\n" if leads else "",
    )


def random_tables(results: Record, least_seconds: float, worst: int) -> str:
    records = results["records"]
    counted = sorted((r for r in records if r["counts"]), key=lambda r: _lead(r) or 0)
    seeds = [record["seed"] for record in records]
    drawn = f"seeds {seeds[0]} to {seeds[-1]}" if seeds else "no seeds"
    cliffs = sum((_lead(record) or 0) < CLIFF for record in counted)
    unserved = sum("PyTorch" in record["errors"] for record in records)
    summary = (
        f"Measured on {results['machine']}. Times are in microseconds.\n\n"
        f"Of {drawn}, {len({r['seed'] for r in counted})} shapes count, with {len(counted)} passes "
        f"that take both contenders over {least_seconds * 1e6:.0f} microseconds. "
        f"Under {CLIFF} of PyTorch's speed: {cliffs}. "
        f"Left out because PyTorch fails or is wrong: {unserved}.\n"
    )
    rows = [
        [
            str(record["seed"]),
            record["cell"],
            record["direction"],
            _time(record, "warpmax"),
            _time(record, "PyTorch"),
            _ratio(_lead(record)),
        ]
        for record in counted[:worst]
    ]
    return _join(
        records,
        summary,
        _means_table([["warpmax over PyTorch's default", *_means(counted, _lead)]]),
        _filled_table(["Seed", "Worst cells", "Pass", "warpmax", "PyTorch", "Speed-up"], rows),
    )


def contention_table(results: Record) -> str:
    rows = [
        [
            record["name"],
            record["cell"],
            record["direction"],
            name,
            _time(record, name),
            f"{held * 1e6:,.1f}",
            _ratio(held / record["seconds"][name]),
        ]
        for record in results["records"]
        for name, held in record["held"].items()
    ]
    header = ["Row", "Cell", "Pass", "Contender", "Free", "One multiprocessor held", "Ratio"]
    title = f"Measured on {results['machine']}. Times are in microseconds.\n"
    return _join(results["records"], title, _filled_table(header, rows))
