"""The softmax benchmark's results as Markdown tables and a chart."""

from pathlib import Path

from benchmarks.results import Record, table

DIRECTIONS = ("forward", "backward")
COLOURS = {"warpmax": "#d62728", "Apex": "#2ca02c", "torch.compile": "#1f77b4", "eager": "#7f7f7f"}


def _shares(record: Record | None, name: str = "warpmax") -> str:
    shares = record["share"].get(name) if record else None
    if shares is None:
        return ""
    return " / ".join(f"{shares[way]:.0f}" if way in shares else "fails" for way in DIRECTIONS)


def gpu_tables(results: Record) -> str:
    grid = results["grid"]
    peers = [name for name in COLOURS if any(name in record["share"] for record in grid)]
    rows = [
        [
            record["mode"],
            "x".join(map(str, record["shape"])),
            *(_shares(record, name) for name in peers),
            _shares(fp16),
            _shares(fp32),
        ]
        for record, fp16, fp32 in zip(grid, results["float16"], results["float32"], strict=True)
    ]
    by_length: dict[int, dict[str, Record]] = {}
    for record in results["between"]:
        by_length.setdefault(record["shape"][3], {})[record["mode"]] = record
    modes = ("scaled", "masked", "causal")
    rate, calls = results["copy rate"], results["tiny call"]
    return "\n".join(
        [
            f"Measured on {results['machine']}, which copied {rate / 1e9:,.0f} GB/s.",
            "A cell gives the percent of the memory limit, forward / backward.\n",
            table(["Mode", "Shape", *peers, "warpmax fp16", "warpmax fp32"], rows),
            "The lengths between the grid's are mostly just past what a kernel shape holds.\n",
            table(
                ["Keys", *modes],
                (
                    [keys, *(_shares(cells.get(m)) for m in modes)]
                    for keys, cells in by_length.items()
                ),
            ),
            "A tiny input shows what one eager call costs the host, without autograd.\n",
            table(
                ["Call", "Microseconds"], ([name, f"{s * 1e6:.1f}"] for name, s in calls.items())
            ),
        ]
    )


def cpu_table(results: Record) -> str:
    def row(record: Record) -> list[str]:
        ours, eager = (record["seconds"][name] for name in ("warpmax", "eager"))
        return [
            record["mode"],
            record["dtype"],
            "x".join(map(str, record["shape"])),
            " / ".join(f"{ours[way] * 1e3:.1f}" for way in DIRECTIONS),
            " / ".join(f"{eager[way] / ours[way]:.1f}" for way in DIRECTIONS),
        ]

    header = ["Mode", "Type", "Shape", "warpmax, ms", "Times as fast as eager"]
    return f"Measured on {results['machine']}, forward / backward.\n\n" + table(
        header, map(row, results["cpu"])
    )


def draw_chart(results: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    modes = list(dict.fromkeys(record["mode"] for record in results["grid"]))
    by_mode = [[record for record in results["grid"] if record["mode"] == mode] for mode in modes]
    figure = Figure(figsize=(13, 5.6), layout="constrained")
    widths = [len(records) + 1 for records in by_mode]
    axes = figure.subplots(2, len(modes), sharey=True, sharex="col", width_ratios=widths)
    for way, row in zip(DIRECTIONS, axes, strict=True):
        for mode, records, panel in zip(modes, by_mode, row, strict=True):
            panel.axhline(100, color="black", linewidth=0.7, linestyle=":")
            for name, colour in COLOURS.items():
                shares = [
                    record["share"].get(name, {}).get(way, float("nan")) for record in records
                ]
                on_top = name == "warpmax"
                panel.plot(shares, "o-", color=colour, label=name, markersize=4, zorder=2 + on_top)
            labels = [str(record["shape"][3]) for record in records]
            panel.set_xticks(range(len(records)), labels, rotation=60, fontsize=8)
            panel.set(ylim=(0, 112), xlim=(-0.5, len(records) - 0.5))
            panel.set_title(mode if way == "forward" else "", fontsize=11)
            panel.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel(f"{way}\n% of the memory limit")
    figure.supxlabel("keys per row", fontsize=10)
    figure.suptitle(f"Softmax in bf16 on {results['machine']}")
    figure.legend(
        *axes[0][0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.savefig(path, dpi=110)
