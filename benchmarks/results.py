"""Where a benchmark's results go: files of their own, and their place in the manual."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]

PAGES = Path(__file__).parents[1] / "docs" / "performance"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--no-docs", action="store_true", help="leave the manual as it is")
    return parser


def parse_for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Without a GPU it exits, and with no error, so that `make benchmark` goes on."""
    arguments = parser.parse_args()
    if arguments.device != "cuda":
        parser.exit(message="This benchmark needs a GPU.\n")
    return arguments


def save(
    arguments: argparse.Namespace,
    name: str,
    results: Record,
    tables: str,
    draw_chart: Callable[[Record, Path], None] | None = None,
) -> None:
    """Writes `name`.json and .md to `--out`, and the tables to the page that marks their place."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / f"{name}.json").write_text(json.dumps(results) + "\n")
    (arguments.out / f"{name}.md").write_text(tables)
    if not arguments.no_docs:
        _replace_in_pages(name, tables)
    if draw_chart is not None:
        draw_chart(results, (arguments.out if arguments.no_docs else PAGES) / f"{name}.png")


def _replace_in_pages(name: str, tables: str) -> None:
    begin, end = f"<!-- begin {name} -->\n", f"<!-- end {name} -->\n"
    for page in PAGES.glob("*.md"):
        before, found, rest = page.read_text().partition(begin)
        if found:
            page.write_text(f"{before}{begin}{tables}\n{rest[rest.index(end) :]}")
