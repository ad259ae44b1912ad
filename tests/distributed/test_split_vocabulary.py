"""A vocabulary split among ranks against one process. Each `check_` runs on all ranks."""

import math

import pytest
import torch
from loss_accuracy import tokens
from torch.testing import assert_close

import warpmax

CLASSES = 66
OPTIONS = [{}, {"label_smoothing": 0.1, "scale": 0.7, "softcap": 5.0, "z_loss": 0.01}]


def own_part(mesh, tensor, dim):
    return tensor.chunk(mesh.size(), dim)[mesh.get_rank()]


def with_gradients(function, *inputs, **options):
    leaves = [t.detach().clone().requires_grad_() for t in inputs]
    result = function(*leaves, **options)
    return result, *torch.autograd.grad(result, leaves, result.detach().cos())


def assert_matches_one(mesh, function, logits, **options):
    result, gradient = with_gradients(function, logits, **options)
    got = with_gradients(function, own_part(mesh, logits, -1), group=mesh.get_group(), **options)
    assert_close(got, (result, own_part(mesh, gradient, -1)))


def with_entropy(logits, **options):
    return torch.stack(warpmax.log_probs(logits, return_entropy=True, **options))


def check_losses(mesh):
    logits, target = tokens(2, 9, CLASSES, device=mesh.device_type, dtype=torch.float64)
    weight = torch.rand_like(logits[0, 0])
    for options in OPTIONS:
        for more in ({"reduction": "none"}, {"weight": weight}, {"inplace_backward": True}):
            assert_matches_one(
                mesh, warpmax.cross_entropy, logits, target=target, **options, **more
            )
    assert_matches_one(mesh, with_entropy, logits, target=target, scale=0.7)

    own = {"weight": own_part(mesh, weight, 0), "group": mesh.get_group()}
    got = warpmax.cross_entropy(own_part(mesh, logits, -1), target, **own)
    assert_close(got, warpmax.cross_entropy(logits, target, weight=weight))

    target = target.where(target < 0, CLASSES - 1)
    for ruled_out in (-math.inf, torch.finfo(logits.dtype).min):
        logits[..., : CLASSES // 2] = ruled_out  # all that the first rank has
        assert_matches_one(mesh, warpmax.cross_entropy, logits, target=target)
        assert_matches_one(mesh, lambda x, **k: 50 * with_entropy(x, **k), logits, target=target)


def check_linear(mesh):
    logits, target = tokens(11, CLASSES, device=mesh.device_type, dtype=torch.float64)
    input, weight, bias = logits[:, :8] / 3, logits.T[:, :8], logits[0]

    def loss(input, weight, bias, **options):
        return warpmax.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)

    for options in (*OPTIONS, {"reduction": "none"}):
        want = with_gradients(loss, input, weight, bias, **options)
        own = (own_part(mesh, t, 0) for t in (weight, bias))
        got = with_gradients(loss, input, *own, group=mesh.get_group(), **options)
        assert_close(got, (*want[:2], *(own_part(mesh, t, 0) for t in want[2:])))


def check_other_derivatives(mesh):
    logits, target = tokens(5, CLASSES, device=mesh.device_type, dtype=torch.float64)
    step = torch.randn_like(logits)

    def derivatives(logits, step, group=None):
        def loss(logits):
            return warpmax.cross_entropy(logits, target, group=group, z_loss=0.1)

        tangent = torch.func.jvp(loss, (logits,), (step,))[1]
        return tangent, torch.autograd.functional.vhp(loss, logits, step)[1]

    tangent, curvature = derivatives(logits, step)
    got = derivatives(own_part(mesh, logits, -1), own_part(mesh, step, -1), mesh.get_group())
    assert_close(got, (tangent, own_part(mesh, curvature, -1)))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("check", [check_losses, check_linear, check_other_derivatives])
def test_the_ranks_match_one_process(ranks, check, count):
    ranks.run(check, count=count)
