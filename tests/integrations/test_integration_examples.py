"""The examples of docs/integrations.md."""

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
