"""The examples that need no other process."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "calls"), [("hugging_face", 2), ("sdpa_drop_in", 1), ("flash_attn_drop_in", 4)]
)
def test_example(capsys, attention_calls, name, calls):
    runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py", run_name="__main__")
    assert float(capsys.readouterr().out.split(":")[-1]) < 1e-5
    assert len(attention_calls) == calls


def test_mean_flow_learns_to_sample_in_one_step(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "mean_flow.py", run_name="__main__")
    noise, samples = (float(line.split(":")[1]) for line in capsys.readouterr().out.splitlines())
    assert samples < noise / 4
