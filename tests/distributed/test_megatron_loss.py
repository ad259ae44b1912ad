"""The fused loss against Megatron's own. Each `check_` runs on all ranks."""

import pytest
import torch
from torch.testing import assert_close

import warpmax

models = pytest.importorskip("benchmarks.training.megatron_models")


def check_function(mesh):
    device, classes = mesh.device_type, 40
    whole = torch.randn(5, 3, classes, device=device) * 3
    target = torch.randint(classes, (5, 3), device=device)
    target[0, 0], target[1, 1] = -1, classes  # padding
    # Megatron smooths over each rank's own classes, so its ranks disagree with each other.
    smoothings = [0.0, 0.1] if mesh.size() == 1 else [0.0]

    def outcome(module, target, smoothing):
        logits = whole.chunk(mesh.size(), -1)[mesh.get_rank()].clone().requires_grad_()
        losses = module.vocab_parallel_cross_entropy(logits.clone(), target, smoothing)
        return losses, *torch.autograd.grad(losses, logits, target.cos())

    with models.model_parallel(device, tensor_model_parallel_size=mesh.size()):
        for smoothing in smoothings:
            ids = target.clamp(0, classes - 1) if smoothing else target
            want = outcome(models.tensor_parallel, ids, smoothing)
            assert_close(outcome(warpmax.megatron, ids, smoothing), want)


def check_model(mesh):
    device, sizes = mesh.device_type, {"tensor_model_parallel_size": mesh.size()}
    settings = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, **sizes}
    with models.model_parallel(device, **sizes):
        model = models.build("gpt", 64, 12, torch.float32, device, **settings)
        tokens, mask = torch.randint(64, (2, 12), device=device), models.causal_mask(2, 12, device)

        def outcome():
            with torch.profiler.profile() as profile:
                loss = models.gpt_loss(model, tokens, mask)
            is_ours = any(event.name == "warpmax::token_sums" for event in profile.events())
            return is_ours, (loss, torch.autograd.grad(loss, list(model.parameters())))

        stock_is_ours, want = outcome()
        warpmax.megatron.fuse_loss([torch.nn.Sequential(model)])
        fused_is_ours, got = outcome()
    assert (stock_is_ours, fused_is_ours) == (False, True)
    assert_close(got, want)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("check", [check_function, check_model])
def test_it_matches_megatrons(ranks, check, count):
    ranks.run(check, count=count)
