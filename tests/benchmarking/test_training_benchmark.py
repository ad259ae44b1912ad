"""The training benchmark, in its tiny mode."""

import contextlib
import itertools
import json
import sys

import pytest
import torch

from benchmarks.training import __main__ as training
from benchmarks.training.models import MODELS, Model


def run(monkeypatch, folder, name):
    arguments = "--device", "cpu", "--rounds", "1", "--out", str(folder), "--models", name
    monkeypatch.setattr(sys, "argv", ["training.py", *arguments])
    training.main()
    (record,) = json.loads((folder / "training_cpu.json").read_text())["models"]
    return record["contenders"], (folder / "training_cpu.md").read_text()


@pytest.mark.parametrize("name", MODELS)
def test_every_contender_trains(monkeypatch, tmp_path, attention_calls, name):
    if name == "megatron":
        pytest.importorskip("megatron.core")
    found, text = run(monkeypatch, tmp_path, name)
    fuses = name not in ("bert", "t5")
    assert found.keys() == set(training.CONTENDERS[: 3 + fuses])
    assert f"| tiny {name} | {found['warpmax']['tokens per second']:,.0f} |" in text
    steps, layers = 9 * (1 + fuses), 6 if name == "t5" else 2
    assert len(attention_calls) == steps * layers
    assert all((call.dropout_p > 0) == (name not in ("llama", "qwen3")) for call in attention_calls)
    if name in ("llama", "qwen3"):  # the others draw different dropout
        for ours in ("warpmax", training.FUSED):
            assert found[ours]["losses"] == pytest.approx(found["eager"]["losses"], rel=2**-8)


def test_a_contender_may_run_out_of_memory(monkeypatch, tmp_path):
    def out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", out_of_memory)
    found, text = run(monkeypatch, tmp_path, "gpt2")
    assert [name for name, record in found.items() if record is None] == ["sdpa"]
    assert "| out of memory |" in text


def test_warpmax_and_sdpa_take_turns(monkeypatch):
    steps = []

    @contextlib.contextmanager
    def step(attention, device, tiny, fused_loss):
        yield (lambda: steps.append((attention, fused_loss)) or torch.ones(())), 1

    monkeypatch.setitem(MODELS, "logged", Model("", step))
    found = training.compare("logged", "cpu", rounds=3)["contenders"]
    assert [len(record["rounds"]) for record in found.values()] == [3, 3, 3, 3]
    turns = [name for name, run in itertools.groupby(steps) if len(list(run)) == 5]
    assert turns == [("warpmax", False), ("sdpa", False), ("warpmax", True)] * 3
