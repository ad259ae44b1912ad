"""A few model types of `sweep_transformers.py`, and faults that it has to notice."""

import pytest
import transformers
from transformers_sweep.report import sweep
from transformers_sweep.verdicts import attention_replaced_by, judge

import warpmax

warpmax.transformers.register()
attention = transformers.AttentionInterface()["warpmax"]


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("llama", "right"),
        ("vit", "right"),
        ("bridgetower", "right"),
        ("inkling2", "right"),
        ("deepseek_v32", "refused"),
        ("git", "by name"),
        ("mpnet", "unreached"),
    ],
)
def test_verdict(model_type, kind):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    verdict = judge(model_type)
    assert verdict.kind == kind, verdict.detail


def drops_the_padding(layer, q, k, v, mask, **keywords):
    mask.hide = None
    return attention(layer, q, k, v, mask, **keywords)


def widens_the_window(layer, q, k, v, mask, **keywords):
    mask.window = keywords["sliding_window"], 0
    return attention(layer, q, k, v, mask, **keywords)


def drops_the_positions(*arguments, position_ids, **keywords):
    return attention(*arguments, **keywords)


@pytest.mark.parametrize(
    ("fault", "model_type", "case"),
    [
        (drops_the_padding, "bert", "right padding"),
        (widens_the_window, "mistral", "plain"),
        (drops_the_positions, "llama", "packed"),
    ],
)
def test_a_planted_fault_fails_the_sweep(capsys, fault, model_type, case):
    with attention_replaced_by(fault):
        assert sweep([model_type], judge) == 1
    line = capsys.readouterr().out.splitlines()[0]
    assert line.startswith("wrong")
    assert f"{case} by" in line
