"""Real megatron-core models, trained on our kernels and on Megatron's unfused path."""

import sys

import pytest
import torch
from kernel_count import count_kernels

import warpmax.megatron
from warpmax.megatron import _patch

models = pytest.importorskip("benchmarks.training.megatron_models")

VOCABULARY, BATCH, LAYERS, STEPS = 128, 4, 2, 4
SIZES = {"num_layers": LAYERS, "hidden_size": 64, "num_attention_heads": 4}


@pytest.fixture
def patch(monkeypatch):
    """`patch()`, undone after the test."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            for attribute in set(_patch._CLASSES) & set(vars(module)):
                monkeypatch.setattr(module, attribute, vars(module)[attribute])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return warpmax.megatron.patch


def test_patched_attention_layer_has_our_softmax_and_the_same_keys(patch):
    from megatron.core.transformer.dot_product_attention import AttnMaskType, DotProductAttention

    def attention():
        config = models.TransformerConfig(masked_softmax_fusion=True, window_size=(3, 0), **SIZES)
        return DotProductAttention(config, 1, AttnMaskType.causal, "self")

    with models.one_rank("cpu"):
        before = attention()
        patch()
        after = attention()
    assert not isinstance(before.scale_mask_softmax, warpmax.megatron.FusedScaleMaskSoftmax)
    assert isinstance(after.scale_mask_softmax, warpmax.megatron.FusedScaleMaskSoftmax)
    assert after.state_dict().keys() == before.state_dict().keys()
    y = after.scale_mask_softmax(torch.zeros(1, 4, 7, 7), None)
    assert y[0, 0, -1].tolist() == [0, 0, 0, 0.25, 0.25, 0.25, 0.25]


@pytest.fixture(scope="module")
def _gpu_rank():
    with models.one_rank("cuda"):
        yield


def loss_of(kind, model, tokens, documents):
    length = tokens.shape[1]
    positions = torch.arange(length, device="cuda")
    if kind == "gpt":
        mask = models.causal_mask(BATCH, length, "cuda")
        if documents:
            mask = mask | (positions // 10 != positions[:, None] // 10)
        return models.gpt_loss(model, tokens, mask)
    real = positions < torch.tensor([[length], [length - 1], [length // 2], [3]], device="cuda")
    losses, _ = model(tokens, real.long(), lm_labels=tokens)
    return losses.float()[real].mean()


def train(kind, length, dtype, fused, documents=False, **settings):
    """Each step's loss and gradients, and how many of our kernels ran."""
    # Large weights, so that attention is far from uniform and a wrong mask shows.
    settings = {**SIZES, "init_method_std": 0.15, "masked_softmax_fusion": fused, **settings}
    model = models.build(kind, VOCABULARY, length, dtype, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = torch.randint(VOCABULARY, (BATCH, length), generator=torch.Generator().manual_seed(0))
    history = []
    with count_kernels("cuda") as counts:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(kind, model, tokens.cuda(), documents)
            (loss * 64).backward()  # keeps fp16 gradients from underflowing
            history.append(
                (
                    loss.item(),
                    {n: p.grad.div_(64).float().clone() for n, p in model.named_parameters()},
                )
            )
            optimizer.step()
    return history, counts


def assert_trains_alike(fused, unfused, dtype):
    assert unfused[1] == {"forward": 0, "backward": 0}
    assert fused[1] == {"forward": LAYERS * STEPS, "backward": LAYERS * STEPS}
    assert fused[0][-1][0] < fused[0][0][0]
    tolerance = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}[dtype]
    for (loss, gradients), (want_loss, want) in zip(fused[0], unfused[0], strict=True):
        assert loss == pytest.approx(want_loss, rel=tolerance / 20)
        assert gradients.keys() == want.keys()
        for name, gradient in gradients.items():
            assert (gradient - want[name]).norm() <= tolerance * want[name].norm(), name


@pytest.mark.cuda
@pytest.mark.usefixtures("_gpu_rank")
@pytest.mark.parametrize("kind", ["gpt", "bert"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("patched", [False, True])
def test_trains_like_the_unfused_path(patch, kind, dtype, patched):
    unfused = train(kind, 64, dtype, fused=False)
    if patched:
        patch()
    assert_trains_alike(train(kind, 64, dtype, fused=True), unfused, dtype)


@pytest.mark.cuda
@pytest.mark.usefixtures("_gpu_rank")
@pytest.mark.parametrize(
    ("kind", "length", "dtype", "settings"),
    [
        ("gpt", 4101, torch.float16, {}),
        ("bert", 37, torch.float32, {}),
        ("gpt", 64, torch.float16, {"documents": True}),
        ("gpt", 64, torch.float16, {"apply_query_key_layer_scaling": True}),
        ("gpt", 50, torch.float32, {"window_size": (9, 0), "softmax_type": "learnable"}),
    ],
    ids=str,
)
def test_patched_megatron_has_no_limits(patch, kind, length, dtype, settings):
    unfused = train(kind, length, dtype, fused=False, **settings)
    patch()
    assert_trains_alike(train(kind, length, dtype, fused=True, **settings), unfused, dtype)
