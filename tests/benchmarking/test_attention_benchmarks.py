"""The benchmarks of models' shapes, random shapes, masks and contention, shrunken for the CPU."""

import contextlib
import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import warpmax
from benchmarks import timing
from benchmarks.attention import (
    contenders,
    contention,
    drawing,
    masks,
    measuring,
    models,
    random_shapes,
)
from benchmarks.attention.model_rows import ROWS


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns a function that gives a benchmark's exit status, records and tables."""

    def run(benchmark, *flags):
        common = "--device", "cpu", "--no-docs", "--out", str(tmp_path)
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *common, *flags])
        status = benchmark.main()
        (path,) = tmp_path.glob("*.json")
        return status, json.loads(path.read_text())["records"], path.with_suffix(".md").read_text()

    return run


def test_every_model_is_checked_and_timed(run):
    status, records, text = run(models)
    assert (status, len(ROWS), len(records)) == (0, 40, 76)
    assert not any(record["errors"] for record in records)
    alone = {record["name"] for record in records if "PyTorch" not in record["seconds"]}
    assert alone == {"Gemma 2 27B", "Gemma 2 9B", "gpt-oss"}
    assert "over 55" in text
    assert "best, fp32" in text
    assert not torch.are_deterministic_algorithms_enabled()


def test_every_mask_is_checked_and_timed(run):
    status, records, _ = run(masks)
    assert (status, len(records)) == (0, 16)
    assert all(0 < record["share"] < 0.6 for record in records[2:12])


def test_the_report_does_without_peers(run):
    status, records, text = run(models, "--only", "swin", "Decode, p", "--contenders", "warpmax")
    assert (status, len(records)) == (0, 5)
    assert "| Model | Cell | Pass | warpmax |\n" in text


@pytest.mark.parametrize(
    ("row", "option"),
    [("MPT", "alibi_slopes"), ("gpt-oss", "sink"), ("ModernBERT", "window"), ("MiniLM", "hide")],
)
def test_a_wrong_row_is_counted_and_the_run_goes_on(run, monkeypatch, row, option):
    attention = warpmax.attention
    monkeypatch.setattr(warpmax, "attention", lambda *a, **o: attention(*a, **o | {option: None}))
    status, records, text = run(models, "--only", row, "DeepSeek")
    assert status == 1
    assert ["warpmax" in record["seconds"] for record in records] == [False, False, True, True]
    assert "Failures: 2." in text


@pytest.mark.parametrize(
    "name", ["AlphaFold", "Float mask", "Gemma 2 9B", "MPT", "gpt-oss", "Decode, padded"]
)
def test_flex_attention_gets_the_same_problem(monkeypatch, name):
    trace = partial(torch.compile, backend="eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", trace)
    cell, flex = ROWS[name].shrunken(), {contenders.FLEX: contenders.flex}
    with contenders.functorch_config.patch(donated_buffer=False):  # which `flex` leaves set
        (record,) = measuring.measure(cell, flex, "cpu", lambda work: 1, ["forward"])
    assert not record["errors"]
    assert record["seconds"]


def test_draws_are_repeatable_and_bounded():
    cells = [drawing.draw(seed) for seed in range(500)]
    assert cells[7] == drawing.draw(7)
    assert all(drawing.peak_bytes(cell) < 10e9 for cell in cells)
    assert all(cell.heads % cell.key_heads == cell.size % 8 == 0 for cell in cells)
    for option in (*drawing.MASKS, "causal", "dropout"):
        assert any(option in cell.mode for cell in cells)


def test_random_shapes_are_drawn_until_enough_count(run, monkeypatch):
    times = iter([1e-6] * 8)  # the first two shapes are too quick
    monkeypatch.setattr(measuring, "quick_timer", lambda device: lambda work: next(times, 1e-3))
    status, records, text = run(random_shapes, "--seeds", "0:40")
    assert status == 0
    assert not any(record["errors"] for record in records)
    assert "Of seeds 0 to 41, 40 shapes count, with 80 passes" in text


def test_random_shapes_in_a_worker(run):
    status, records, _ = run(random_shapes, "--seeds", "3:5", "--workers", "1")
    assert status == 0
    assert all(len(record["seconds"]) == 2 for record in records)


def test_a_time_limit_still_gives_a_report(run):
    status, records, text = run(random_shapes, "--time-limit", "0")
    assert (status, records) == (0, [])
    assert "0 shapes count" in text


def test_contention_spins_again_if_the_spin_ends_early(monkeypatch):
    ended, spins = iter([True, False]), []
    stream = SimpleNamespace(query=lambda: next(ended), synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", spins.append)
    monkeypatch.setattr(timing, "device_seconds", lambda work, rounds: 1e-3 * (1 + len(spins)))
    inputs = ROWS["ViT"].shrunken().inputs("cpu")
    monkeypatch.setattr(contention.Cell, "inputs", lambda cell, device: inputs)
    record = contention.measure("ViT", ROWS["ViT"], "warpmax", "backward")
    assert spins[1] > spins[0]
    text = contention.comparison.contention_table({"machine": "none", "records": [record]})
    assert "| backward | warpmax | 1,000.0 | 3,000.0 | 3.00 |" in text
