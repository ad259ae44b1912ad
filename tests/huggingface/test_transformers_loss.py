"""`fuse_loss` against transformers' own losses."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers_models import batch, build

import warpmax
from warpmax.transformers import fuse_loss


def outcome(model, **inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output.loss, output.logits, [p.grad for p in model.parameters() if p.grad is not None]


def labelled(device):
    inputs = batch(device)
    return inputs | {"labels": inputs["input_ids"].where(inputs["input_ids"] % 4 != 0, -100)}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "modernbert"])
def test_the_loss_the_logits_and_the_gradients_stay(device, kind):
    stock, inputs = build(kind, "eager", device), labelled(device)
    fused = copy.deepcopy(stock)
    fuse_loss(fused)
    assert fused.loss_function.__module__.startswith("warpmax")
    for keywords in (
        {},
        {"num_items_in_batch": 70},
        {"num_items_in_batch": torch.tensor(70)},
        {"shift_labels": inputs["labels"].flip(1)},
        {"shift_labels": inputs["labels"].flatten()},
        {"labels": inputs["labels"].clamp_min(0), "ignore_index": 0},
    ):
        assert_close(outcome(fused, **inputs | keywords), outcome(stock, **inputs | keywords))


def test_no_wide_copy_of_the_logits_is_kept(device):
    model, kept = build("llama", "eager", device).bfloat16(), []
    fuse_loss(model)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        logits = model(**labelled(device)).logits
    assert [t.dtype for t in kept if t.numel() == logits.numel()] == [torch.bfloat16]


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, torch.compile, torch.nn.Sequential])
def test_a_wrapped_model_twice_and_pickled(wrap):
    model = build("llama", "eager")
    keys = list(model.state_dict())
    fuse_loss(wrap(model))
    fuse_loss(model)
    assert list(model.state_dict()) == keys
    assert pickle.loads(pickle.dumps(model)).loss_function.__module__.startswith("warpmax")
    assert not build("llama", "eager").loss_function.__module__.startswith("warpmax")


def test_what_it_cannot_replace():
    with pytest.raises(TypeError, match="model got Linear"):
        fuse_loss(torch.nn.Linear(2, 2))
    model = build("llama", "eager")
    with pytest.raises(ValueError, match="LlamaModel never calls its loss_function"):
        fuse_loss(model.model)
    model.loss_function = warpmax.log_probs
    with pytest.raises(ValueError, match="loss is log_probs"):
        fuse_loss(model)
    assert model.loss_function is warpmax.log_probs


def test_a_wrapper_of_several_models():
    tower, teacher, student = (build("llama", "eager") for _ in range(3))
    fuse_loss(torch.nn.ModuleList([tower.model, teacher, student]))
    assert teacher.loss_function is student.loss_function
    assert student.loss_function.__module__.startswith("warpmax")
