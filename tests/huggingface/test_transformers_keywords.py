"""Whatever a model's eager attention reads is served, or raises."""

import pytest
import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers_models import TOKENS, batch, build

HEADS = 4


def eager_attention_forward(module, query, key, value, mask, sinks=None, named=None, **rest):
    """Of a model that transformers does not have yet."""
    scores = query @ key.mT * module.scaling * getattr(module, "temperature", 1)
    scores = scores + rest.get("got", 0) + (rest["indexed"] if "indexed" in rest else 0)  # noqa: SIM401
    scores = shifted(scores, module, **rest) + (named or 0) + (0 if mask is None else mask)
    sinks = module.sinks.view(-1, 1, 1) if sinks is None else sinks
    weights = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return (weights @ value).transpose(1, 2), weights


def shifted(scores, layer, by_helper=0, **_):
    return scores + by_helper + (0 if layer.shift is None else layer.shift)


class Layer(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.scaling, self.shift = 0.5, None
        self.sinks = nn.Parameter(torch.randn(HEADS, device=device))

    def forward(self, name, q, k, v, mask=None, chosen=None, **keywords):
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        return attend(self, q, k, v, mask, chosen_keys=chosen, layer_number=3, **keywords)


class Derived(Layer):
    def forward(self, *arguments, **keywords):
        return super().forward(*arguments, **keywords)


def qkv(device="cpu"):
    return [torch.randn(2, HEADS, TOKENS, 16, device=device, requires_grad=True) for _ in range(3)]


def assert_same_with_gradients(got, want, leaves):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    direction = torch.randn_like(want)
    gradients = (torch.autograd.grad(out, leaves, direction) for out in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer_class", [Layer, Derived])
@pytest.mark.parametrize("name", ["named", "got", "indexed", "by_helper"])
def test_a_keyword_that_eager_reads_raises(layer_class, name):
    with pytest.raises(ValueError, match=f"{name} got a value in {layer_class.__name__}"):
        layer_class()("warpmax", *qkv(), **{name: 0.5})


@pytest.mark.parametrize("name", ["temperature", "shift"])
def test_an_attribute_that_eager_reads_raises(name):
    layer = Layer()
    setattr(layer, name, 2.0)
    with pytest.raises(ValueError, match=f"module.{name} got a value"):
        layer("warpmax", *qkv())


def test_a_tensor_that_the_layer_passes_raises():
    """As sparse attention passes its indices, in place of the mask that "eager" gets."""
    with pytest.raises(ValueError, match="chosen_keys got a value"):
        Layer()("warpmax", *qkv(), chosen=torch.zeros(2, TOKENS, 4))


@pytest.mark.parametrize(
    ("name", "message"),
    [("head_mask", "no head mask"), ("cache", "no paged cache"), ("block_table", "no paged cache")],
)
def test_what_the_caller_asks_for_and_is_not_served_raises(name, message):
    with pytest.raises(ValueError, match=message):
        Layer()("warpmax", *qkv(), **{name: torch.ones(HEADS)})


def test_keywords_that_eager_ignores_change_nothing():
    model, inputs = build("llama", "warpmax"), batch()
    others = {"num_items_in_batch": torch.tensor(3), "named": 0.5, "head_mask": None}
    assert torch.equal(model(**inputs, **others).logits, model(**inputs).logits)


def test_the_rule_holds_when_compiled():
    layer, inputs = Layer(), qkv()
    got, _ = torch.compile(layer, fullgraph=True, backend="eager")("warpmax", *inputs)
    torch.testing.assert_close(got, layer("eager", *inputs)[0])
    with pytest.raises(ValueError, match="named got a value"):
        torch.compile(layer, backend="eager")("warpmax", *inputs, named=0.5)


def test_sinks_and_scaling_are_read_from_the_layer(device):
    layer, inputs = Layer(device), qkv(device)
    got, want = (layer(name, *inputs)[0] for name in ("warpmax", "eager"))
    assert_same_with_gradients(got, want, [*inputs, layer.sinks])


@pytest.mark.parametrize("case", ["plain", "documents", "maps", "a row sees nothing"])
def test_a_sink_for_each_token(device, case):
    layer, inputs = Layer(device), qkv(device)
    sinks = torch.randn(2, HEADS, TOKENS, 1, device=device).add(3).requires_grad_()
    keywords = {"sinks": sinks, "output_attentions": case == "maps"}
    mask = torch.zeros(2, 1, TOKENS, TOKENS, device=device)
    if case == "documents":
        offsets = torch.tensor([0, TOKENS, TOKENS + 8, 2 * TOKENS], device=device)
        keywords |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        mask[1, :, :8, 8:] = mask[1, :, 8:, :8] = -torch.inf
    if case == "a row sees nothing":
        mask[:, :, 2] = -torch.inf
    got, got_maps = layer("warpmax", *inputs, None if case == "documents" else mask, **keywords)
    want, want_maps = layer("eager", *inputs, mask, **keywords)
    assert_same_with_gradients(got, want, [*inputs, sinks])
    torch.testing.assert_close(got_maps, want_maps if case == "maps" else None)


def test_sinks_of_another_shape_raise():
    with pytest.raises(ValueError, match=r"sinks got shape \[2, 4, 21, 3\]"):
        Layer()("warpmax", *qkv(), sinks=torch.zeros(2, HEADS, TOKENS, 3))
