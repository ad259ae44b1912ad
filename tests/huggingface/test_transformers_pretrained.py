"""Pretrained models give on warpmax what they give on "eager". Skipped without the model hub."""

import functools
import runpy
from pathlib import Path

import httpx
import huggingface_hub
import pytest
import torch
import transformers
from transformers_checks import assert_like_eager, assert_no_matrices

import warpmax

warpmax.transformers.register()

TEXTS = ["The quick brown fox jumps over the lazy dog, and then", "Paris is the capital of"]


@functools.cache
def hub_error():
    url = huggingface_hub.hf_hub_url("openai-community/gpt2", "config.json")
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=10)
    except (httpx.TransportError, OSError) as error:
        return error


def load(auto_class, name):
    if hub_error():
        pytest.skip(f"the model hub cannot be reached: {hub_error()}")
    return [auto_class.from_pretrained(name, attn_implementation=a) for a in ("warpmax", "eager")]


def assert_same_text(ours, eager, inputs, **options):
    options = {"do_sample": False, "max_new_tokens": 6, **options}
    assert torch.equal(ours.generate(**inputs, **options), eager.generate(**inputs, **options))


def test_the_rollout_example(capsys, monkeypatch):
    if hub_error():
        pytest.skip(f"the model hub cannot be reached: {hub_error()}")
    monkeypatch.setattr("sys.argv", ["rollout.py", "openai-community/gpt2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rollout.py"), run_name="__main__")
    *_, log_probs, attention = capsys.readouterr().out.splitlines()
    assert float(log_probs.split(":")[1]) < 1e-3
    assert attention.endswith(": 0")


def test_gpt2(attention_calls):
    name = "openai-community/gpt2"
    ours, eager = load(transformers.AutoModelForCausalLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    inputs = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    assert_like_eager(ours, eager, inputs, inputs.attention_mask)
    assert len(attention_calls) == 12
    assert_same_text(ours, eager, inputs)
    assert len(attention_calls) == 12 + 6 * 12
    assert_no_matrices(attention_calls)


def test_bert(attention_calls):
    name = "google-bert/bert-base-uncased"
    ours, eager = load(transformers.AutoModelForMaskedLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    assert_like_eager(ours, eager, inputs, inputs.attention_mask)
    assert len(attention_calls) == 12
    assert_no_matrices(attention_calls)


def test_t5(attention_calls):
    name = "google-t5/t5-small"
    ours, eager = load(transformers.AutoModelForSeq2SeqLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"translate English to German: {text}" for text in TEXTS]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    targets = tokenizer(["Der schnelle braune Fuchs", "Paris"], padding=True, return_tensors="pt")
    decoder = {f"decoder_{key}": value for key, value in targets.items()}
    assert_like_eager(ours, eager, {**inputs, **decoder}, targets.attention_mask)
    assert len(attention_calls) == 6 + 2 * 6
    assert_same_text(ours, eager, inputs, min_new_tokens=6)
    assert len(attention_calls) == 18 + 6 + 6 * 2 * 6
    assert_no_matrices(attention_calls)


def test_vit(attention_calls):
    ours, eager = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    assert_like_eager(ours, eager, {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1})
    assert len(attention_calls) == 12
    assert_no_matrices(attention_calls)


def test_whisper(attention_calls):
    name = "openai/whisper-tiny"
    ours, eager = load(transformers.AutoModelForSpeechSeq2Seq, name)
    seconds = torch.arange(48_000) / 16_000
    chirp = torch.sin(2000 * seconds**2) + 0.1 * torch.randn_like(seconds)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(chirp.numpy(), sampling_rate=16_000, return_tensors="pt")
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])  # transcribe English, without times
    assert_like_eager(ours, eager, {**inputs, "decoder_input_ids": prompt})
    assert len(attention_calls) == 4 + 2 * 4
    assert_same_text(ours, eager, inputs, language="en", min_new_tokens=6)
    assert len(attention_calls) == 12 + 4 + 6 * 2 * 4
    assert_no_matrices(attention_calls)
