"""The accuracy contract of docs/api.md, as assertions against the float64 reference."""

import torch

import warpmax
from warpmax import _reference

HALF_TYPES = [torch.float16, torch.bfloat16]
TUNED_TYPES = [*HALF_TYPES, torch.float32]
ALL_TYPES = [*TUNED_TYPES, torch.float64]

SEED = 1234


def ulp(value, dtype):
    info = torch.finfo(dtype)
    return torch.exp2(torch.floor(torch.log2(value.abs().clamp_min(info.tiny)))) * info.eps


def dropout_factor(shape, p, device):
    """What dropout multiplies each position by after `torch.manual_seed(SEED)`."""
    if p == 0:
        return torch.ones((), dtype=torch.float64, device=device)
    torch.manual_seed(SEED)
    kept = warpmax.softmax(torch.zeros(shape, device=device), dropout_p=p) != 0
    keep_rate = 1 - round(p * 2**16) / 2**16
    return kept.double() / keep_rate if keep_rate else kept.double()


def plain_softmax(x, factor, sink=None, dtype=None, **options):
    score = _reference.scores(x if dtype is None else x.to(dtype), **options)
    y = _reference.probabilities(score, sink)
    return y * factor.to(y.dtype)


def working_cost(x, options):
    """Per row, the relative error that the working precision itself costs."""
    shows = _reference.scores(x, **{k: v for k, v in options.items() if k != "sink"}) > -torch.inf
    zeros = torch.zeros_like(x)
    terms = [
        _reference.scores(x, scale=options.get("scale", 1.0), softcap=options.get("softcap")),
        _reference.scores(zeros, bias=options.get("bias")),
        _reference.scores(
            zeros,
            alibi_slopes=options.get("alibi_slopes"),
            align=options.get("align", "bottom_right"),
        ),
    ]
    largest = torch.stack(terms).abs().where(shows, 0).nan_to_num(0, 0).amax(0)
    return (largest.amax(-1, keepdim=True) if x.dim() else largest) * 2.0**-21


def widened(options):
    return {
        name: value.detach().double()
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in options.items()
    }


def assert_probabilities(y, x, factor=None, **options):
    options = widened(options)
    wide = x.detach().double()
    want = plain_softmax(wide, torch.ones(()) if factor is None else factor, **options)
    assert y.shape == want.shape
    assert torch.equal(y.isnan(), want.isnan())
    if y.numel() == 0:
        return
    hidden = (
        _reference.scores(wide, **{k: v for k, v in options.items() if k != "sink"}) == -torch.inf
    )
    assert not y[hidden].any(), "hidden positions are exactly 0"

    cost = working_cost(wide, options)
    underflow = torch.finfo(torch.float32).tiny * (1 if factor is None else factor.clamp_min(1))
    if x.dtype == torch.float64 and y.dtype == torch.float64:
        bound = want * (1e-13 + cost * 2.0**-29) + torch.finfo(torch.float64).tiny
    elif y.dtype in HALF_TYPES:
        bound = ulp(want, y.dtype) + want * cost + underflow
    else:
        bound = want * (2e-5 + cost) + underflow
    excess = ((y.double() - want).abs() / bound)[~want.isnan()]
    assert (excess <= 1).all(), f"error is {excess.max():.3g} times the bound"


def _gradients(function, grad, x, options):
    leaves = {"x": x, **{k: options[k] for k in ("bias", "sink") if options.get(k) is not None}}
    leaves = {name: value.detach().requires_grad_() for name, value in leaves.items()}
    y = function(**{**options, **leaves})
    gradients = torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype))
    return y.detach(), dict(zip(leaves, gradients, strict=True))


def check_softmax(x, *, grad=None, dropout_p=0.0, dtype=None, **options):
    """Checks `warpmax.softmax`, and its gradients by x, the bias and the sink. Returns y."""
    factor = dropout_factor(x.shape, dropout_p, x.device)
    if grad is None:
        grad = torch.randn(x.shape, device=x.device).to(dtype or x.dtype)

    def ours(**arguments):
        torch.manual_seed(SEED)
        return warpmax.softmax(**arguments, dtype=dtype, dropout_p=dropout_p)

    y, got = _gradients(ours, grad, x, options)
    assert_softmax(y, got, x, grad, factor, dtype, **options)
    return y


def assert_softmax(y, got, x, grad, factor, dtype=None, **options):
    """`got` holds the gradients by name."""
    assert y.dtype == (dtype or x.dtype)
    assert y.is_contiguous()
    assert_probabilities(y, x, factor, **options)

    wide, wide_options = x.double(), widened(options)
    exact_y, exact = _gradients(
        lambda **a: plain_softmax(factor=factor, **a), grad, wide, wide_options
    )
    _, plain = _gradients(
        lambda **a: plain_softmax(factor=factor, dtype=dtype, **a), grad, x, options
    )
    if x.numel() == 0:
        assert all(torch.equal(got[name], plain[name]) for name in got)
        return

    # Every gradient is a sum of the terms y * grad and p * sum(y * grad).
    summands = (exact_y * grad.double()).abs()
    cost = working_cost(wide, wide_options) * (2.0**-29 if x.dtype == torch.float64 else 1)
    for name, want in exact.items():
        assert got[name].dtype == plain[name].dtype
        assert got[name].shape == want.shape
        gain = abs(options.get("scale", 1.0)) if name == "x" else 1
        terms_per_result = x.numel() // want.numel()
        coarser = max(x.dtype, got[name].dtype, key=lambda t: torch.finfo(t).eps)
        largest = torch.atleast_1d(summands).sum(-1).max() * gain
        bound = (
            3 * (plain[name].double() - want).abs().max()
            + ulp(largest, coarser)
            + (summands * cost).max() * gain * terms_per_result**0.5
            + torch.finfo(torch.float32).tiny * (x.dtype != torch.float64)
        )
        if x.dtype == torch.float64:
            bound = bound + 1e-13 * largest * terms_per_result**0.5  # the plain error is 0 here
        error = (got[name].double() - want).abs().max()
        assert error <= bound, f"the gradient of {name} is off by {error:.3g}, over {bound:.3g}"
    score_options = {k: v for k, v in wide_options.items() if k != "sink"}
    assert not got["x"][_reference.scores(wide, **score_options) == -torch.inf].any()


def randn(*shape, device, dtype=torch.float32, spread=3.0):
    return (torch.randn(shape, device=device) * spread).to(dtype)


def random_mask(*shape, device, share=0.4):
    return torch.rand(shape, device=device) < share
