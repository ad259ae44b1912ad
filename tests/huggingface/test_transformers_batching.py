"""Continuous batching on warpmax, by its own name and as the stand-in for flash-attn."""

import dataclasses
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers_models import batch, build

from warpmax._ops.op import Op

PROMPTS = [[2 + (7 * i + n) % 90 for i in range(n)] for n in (5, 70, 33, 1, 48)]
NEW_TOKENS = 6


def generate_batch(model, page_size=16, **settings):
    """Batches are short, so that prompts are cut and meet other requests' decoding."""
    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    settings["page_size" if "page_size" in fields else "block_size"] = page_size
    results = model.generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(num_blocks=96, max_batch_tokens=64, **settings),
        progress_bar=False,
    )
    tokens = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [tokens[tuple(prompt)] for prompt in PROMPTS]


def one_by_one(model):
    """With no cache at all."""
    found = []
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt], device=model.device)
        for _ in range(NEW_TOKENS):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
        found.append(tokens[0, -NEW_TOKENS:].tolist())
    return found


@pytest.fixture
def ops(monkeypatch):
    """Counts the calls of our ops by name, and by whether they are batch-invariant."""
    counts, call = Counter(), Op.__call__

    def counting(op, arguments):
        counts[op.name, arguments.get("batch_invariant", False)] += 1
        return call(op, arguments)

    monkeypatch.setattr(Op, "__call__", counting)
    return counts


@pytest.mark.parametrize(
    ("kind", "page_size", "is_paged"),
    [("llama", 16, True), ("llama", 8, False), ("gemma2", 16, False), ("gpt_oss", 16, False)],
)
def test_it_gives_eagers_tokens(device, ops, kind, page_size, is_paged):
    model = build(kind, "warpmax", device)
    graphs = {"use_cuda_graph": False} if kind == "gpt_oss" else {}  # its experts wait for the GPU
    assert generate_batch(model, page_size, **graphs) == one_by_one(build(kind, "eager", device))
    assert ops["attention", False] > 0
    assert (ops["attention_appending", False] > 0) == is_paged
    assert model.config._attn_implementation == "warpmax"


def test_padded_batches():
    """Without a GPU, only a compile config pads them. Compiling would take long."""
    compiled = CompileConfig(backend="eager", mode=None, dynamic=True)
    settings = {"varlen_compile_config": compiled, "decode_compile_config": compiled}
    with torch.compiler.set_stance("force_eager"):
        got = generate_batch(build("llama", "warpmax"), **settings)
    assert got == one_by_one(build("llama", "eager"))


def test_a_window_that_only_the_config_names():
    settings = {"intermediate_size": 64, "num_key_value_heads": 2, "sliding_window": 6}
    settings |= {"num_local_experts": 2, "experts_implementation": "eager"}
    ours, eager = (build("phimoe", name, **settings) for name in ("warpmax", "eager"))
    assert generate_batch(ours) == one_by_one(eager)


def test_other_implementations_are_left_alone(ops):
    assert generate_batch(build("llama", "sdpa")) == one_by_one(build("llama", "eager"))
    assert not ops


def test_the_config_asks_for_batch_invariance(device, ops):
    model = build("llama", "warpmax", device)
    model.config.batch_invariant_attention = True
    assert generate_batch(model) == one_by_one(model)
    assert set(ops) == {("attention", True), ("attention_appending", True)}


def test_an_ordinary_call_beside_a_manager_keeps_its_padding_or_raises():
    model, inputs = build("llama", "warpmax"), batch(padding="left")
    want = model(**inputs).logits
    model.init_continuous_batching(GenerationConfig(eos_token_id=-1))
    if model.config._attn_implementation == "warpmax":
        assert torch.equal(model(**inputs).logits, want)
    else:
        with pytest.raises(ValueError, match="Stop its manager"):
            model(**inputs)


ON_FLASH_ATTENTION_2 = """
import sys
import torch
import transformers

device = sys.argv[1]
if device == "cpu":  # it takes flash-attn only on a GPU
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
from test_transformers_batching import generate_batch, one_by_one
from transformers_models import batch, build

ours, eager = build("llama", "flash_attention_2", device), build("llama", "eager", device)
for padding in (None, "left"):
    inputs = batch(device, padding)
    shown = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    results = []
    for model in (ours, eager):
        logits = model(**inputs).logits[shown]
        results.append([logits, *torch.autograd.grad(logits.square().mean(), model.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    options = {"do_sample": False, "max_new_tokens": 4}
    assert torch.equal(ours.generate(**inputs, **options), eager.generate(**inputs, **options))
settings = {"use_cuda_graph": device == "cuda", "use_async_batching": False}  # see the manual
assert generate_batch(ours, **settings) == one_by_one(eager)
print(sys.modules["flash_attn"].__name__)
"""


def test_flash_attention_2_runs_on_the_stand_in(device, tmp_path):
    script = tmp_path / "model.py"
    script.write_text(ON_FLASH_ATTENTION_2)
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    finished = subprocess.run(
        [sys.executable, "-m", "warpmax.run", "--flash-attn", script, device],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.stdout == "warpmax.flash_attn\n", finished.stderr
