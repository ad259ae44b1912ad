"""The accuracy contract of docs/loss.md, as assertions against PyTorch in float64."""

import torch
from accuracy import randn, ulp, widened

import warpmax


def scores(logits, scale=1.0, softcap=None):
    return logits * scale if softcap is None else softcap * (logits * scale / softcap).tanh()


def plain_loss(logits, target, *, scale=1.0, softcap=None, z_loss=0.0, reduction="mean", **options):
    rows, ids = (
        scores(logits, scale, softcap).reshape(-1, logits.shape[-1]),
        target.flatten().long(),
    )
    losses = torch.nn.functional.cross_entropy(rows, ids, reduction="none", **options)
    counted = ids != options.get("ignore_index", -100)
    if z_loss:
        losses = losses + z_loss * rows.logsumexp(-1).square() * counted
    if reduction == "none":
        return losses.view(target.shape)
    weight = options.get("weight")
    total = counted.sum() if weight is None else weight[ids[counted]].sum()
    return losses.sum() / (total if reduction == "mean" else 1)


def plain_log_probs(logits, target, *, ignore_index=-100, **options):
    """With the entropy."""
    logs = scores(logits, **options).log_softmax(-1)
    counted = target != ignore_index
    chosen = logs.gather(-1, target.long().where(counted, 0)[..., None])[..., 0]
    entropy = -(logs.exp() * logs.where(logs.isfinite(), 0)).sum(-1)
    return chosen.where(counted, 0), entropy.where(counted, 0)


def tokens(*shape, device, dtype=torch.float32, ignored=-100):
    """Logits and targets. Every third token is ignored, from the second on."""
    target = torch.randint(shape[-1], shape[:-1], device=device)
    target.view(-1)[1::3] = ignored
    return randn(*shape, device=device, dtype=dtype), target


def assert_within(got, want, size):
    """`size` is that of the terms which make up the result."""
    assert got.shape == want.shape
    relative = 1e-13 if got.dtype == torch.float64 else 2e-5
    bound = ulp(want, got.dtype) + relative * size + torch.finfo(torch.float32).tiny
    finite = want.isfinite()
    torch.testing.assert_close(got[~finite].double(), want[~finite], equal_nan=True)
    excess = ((got.double() - want).abs() / bound)[finite]
    assert (excess <= 1).all(), f"error is {excess.max():.3g} times the bound"


def check(ours, plain, logits, target, **options):
    """Compares each result, and the logits' gradient from all of them."""
    narrow, wide = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    got, want = ours(narrow, target, **options), plain(wide, target, **widened(options))
    got, want = ((got,), (want,)) if torch.is_tensor(got) else (got, want)
    for result, exact in zip(got, want, strict=True):
        assert result.dtype == torch.promote_types(logits.dtype, torch.float32)
        assert_within(result.detach(), exact.detach(), 1 + exact.detach().abs())

    grads = [torch.rand_like(result) + 0.5 for result in got]
    (gradient,) = torch.autograd.grad(got, narrow, grads)
    (exact,) = torch.autograd.grad(want, wide, [grad.double() for grad in grads])
    assert gradient.dtype == logits.dtype
    share = 1 / max(target.numel(), 1) if got[0].dim() < target.dim() else 1
    row_size = exact.abs().amax(-1, keepdim=True).clamp_min(share / 8)
    assert_within(gradient, exact, row_size)
    assert not gradient[target == options.get("ignore_index", -100)].any()


def check_loss(logits, target, **options):
    check(warpmax.cross_entropy, plain_loss, logits, target, **options)


def check_log_probs(logits, target, **options):
    def with_entropy(*tensors, **options):
        return warpmax.log_probs(*tensors, **options, return_entropy=True)

    check(with_entropy, plain_log_probs, logits, target, **options)
