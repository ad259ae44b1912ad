"""The attention benchmark's results as Markdown tables and a chart."""

import math
from pathlib import Path
from statistics import geometric_mean

from benchmarks.attention.contenders import GPU_CONTENDERS, OURS
from benchmarks.results import Record, table


def _rates(record: Record, copy_rate: float | None = None) -> dict[str, float]:
    """TFLOP/s, or with a copy rate the percent of the memory limit."""
    work = record["flops"] / 1e12 if copy_rate is None else 100 * record["bytes"] / copy_rate
    return {name: work / seconds for name, seconds in record["seconds"].items()}


def _best_peer(rates: dict[str, float]) -> float:
    return max((rate for name, rate in rates.items() if name not in OURS), default=0)


def _lead(rates: dict[str, float]) -> str:
    return f"{rates['warpmax'] / best:.2f}" if (best := _best_peer(rates)) else ""


def _grid_table(title: str, records: list[Record], copy_rate: float) -> str:
    decode = title == "decode"
    rows = {record["cell"]: _rates(record, copy_rate if decode else None) for record in records}
    names = [name for name in GPU_CONTENDERS if any(name in rates for rates in rows.values())]
    if title == "dense":
        means = {
            name: geometric_mean(rates[name] for rates in rows.values())
            for name in names
            if all(name in rates for rates in rows.values())
        }
        if all(map(_best_peer, rows.values())):
            means["best in each cell"] = geometric_mean(map(_best_peer, rows.values()))
        rows["geometric mean"] = means
    unit = "% of the memory limit" if decode else "TFLOP/s"
    return table(
        [f"{title.capitalize()}, {unit}", *names, "warpmax / best peer"],
        (
            [cell, *(f"{rates[name]:.0f}" if name in rates else "" for name in names), _lead(rates)]
            for cell, rates in rows.items()
        ),
    )


def gpu_tables(results: Record) -> str:
    rate = results["copy rate"]
    calls = [
        [kind, *(f"{s * 1e6:.1f}" for s in both)] for kind, both in results["tiny call"].items()
    ]
    return "\n".join(
        [
            f"Measured on {results['machine']}, which copied {rate / 1e9:,.0f} GB/s.\n",
            *(_grid_table(title, records, rate) for title, records in results["grids"].items()),
            table(["An eager call on a tiny input, microseconds", "warpmax", "PyTorch"], calls),
            table(
                ["Tokens; causal with a key mask, H 16, D 128", "Bytes beyond inputs and results"],
                ([f"{int(n):,}", f"{size:,}"] for n, size in results["extra bytes"].items()),
            ),
        ]
    )


def cpu_table(results: Record) -> str:
    title = f"Measured on {results['machine']}, {results['direction']}.\n\n"
    return title + table(
        ["Cell", "warpmax, ms", "Times as fast as PyTorch"],
        (
            [r["cell"], f"{r['seconds']['warpmax'] * 1e3:.1f}", _lead(_rates(r))]
            for r in results["cpu"]
        ),
    )


def draw_chart(results: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    grids = [results["grids"][title] for title in ("dense", "options")]
    figure = Figure(figsize=(13, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[len(grid) for grid in grids])
    colours = (
        "#d62728",
        "#ff7f0e",
        "#ff9896",
        "#2ca02c",
        "#7f7f7f",
        "#9467bd",
        "#1f77b4",
        "#8c564b",
    )
    legend = {}
    for panel, records in zip(panels, grids, strict=True):
        for name, colour in zip(GPU_CONTENDERS, colours, strict=True):
            rates = [_rates(record).get(name, math.nan) for record in records]
            if not all(map(math.isnan, rates)):
                (legend[name],) = panel.plot(rates, "o", color=colour, zorder=2 + (name in OURS))
        parts = (record["cell"].split(", ") for record in records)
        labels = [f"{mode}, {size}, {length}" for mode, size, _, _, length in parts]
        panel.set_xticks(range(len(records)), labels, rotation=60, ha="right", fontsize=8)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="TFLOP/s over visible scores", ylim=(0, None))
    figure.suptitle(f"Attention {results['direction']} in bf16 on {results['machine']}")
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
