"""The benchmarks write their tables into the manual."""

import json
import shutil

import pytest

from benchmarks import results

NAMES = [
    "attention_cache_cuda",
    "attention_contention_cuda",
    "attention_derivatives_cuda",
    "attention_masks_cuda",
    "attention_models_cuda",
    "attention_random_cuda",
    "generation_cuda",
    "loss_cpu",
    "loss_cuda",
    "megatron_cuda",
    "softmax_off_grid",
    "split_sequence_cuda",
    "switch_cuda",
    "switch_models_cuda",
    "training_cuda",
    *(
        f"{name}_{device}"
        for name in ("softmax", "attention_forward", "attention_backward")
        for device in ("cpu", "cuda")
    ),
]


@pytest.fixture
def manual(monkeypatch, tmp_path):
    """Returns a function that reads a copy of the pages."""
    pages = shutil.copytree(results.PAGES, tmp_path / "pages")
    monkeypatch.setattr(results, "PAGES", pages)
    return lambda: "".join(page.read_text() for page in sorted(pages.glob("*.md")))


def save(folder, name, tables, *flags):
    arguments = results.argument_parser("").parse_args(["--out", str(folder), *flags])
    results.save(arguments, name, {"seconds": 1}, tables)


@pytest.mark.parametrize("name", NAMES)
def test_tables_replace_the_last_ones_and_nothing_else(manual, tmp_path, name):
    before = manual()
    save(tmp_path, name, "| first |\n")
    first = manual()
    assert first.count("| first |") == 1
    assert first.startswith(before[: before.index(f"<!-- begin {name}")])
    assert first.endswith(before[before.index(f"<!-- end {name}") :])
    save(tmp_path, name, "| second \\1 |\n")
    assert manual() == first.replace("| first |", "| second \\1 |")


def test_no_docs_leaves_the_manual_alone(manual, tmp_path):
    before = manual()
    save(tmp_path, "softmax_cpu", "| new |\n", "--no-docs")
    assert manual() == before
    assert (tmp_path / "softmax_cpu.md").read_text() == "| new |\n"
    assert json.loads((tmp_path / "softmax_cpu.json").read_text()) == {"seconds": 1}
