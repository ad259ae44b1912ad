"""Attention's accuracy contract of docs/api.md, as assertions against the float64 reference."""

import torch
from accuracy import SEED, ulp, widened, working_cost

import warpmax
from warpmax import _reference


def make_qkv(
    device, dtype, batch, queries, keys, heads=2, key_heads=None, size=64, value_size=None
):
    """Views into NaN, so that a read of anything but their own elements shows."""

    def tokens(length, count, features):
        padded = -(-features // 8) * 8 + 8
        memory = torch.full(
            (batch, length + 2, count + 1, padded), torch.nan, dtype=dtype, device=device
        )
        view = memory[:, 1:-1, :count, :features]
        return view.copy_(torch.randn(view.shape, device=device))

    key_heads = key_heads or heads
    return (
        tokens(queries, heads, size),
        tokens(keys, key_heads, size),
        tokens(keys, key_heads, value_size or size),
    )


def dropout_factor(shape, p, device):
    """What dropout multiplies each position by after `torch.manual_seed(SEED)`."""
    if p == 0:
        return None
    batch, heads, queries, keys = shape
    q, k = (
        torch.zeros(batch, n, heads, 1, dtype=torch.float64, device=device) for n in (queries, keys)
    )
    torch.manual_seed(SEED)
    return warpmax.attention(q, k, k, dropout_p=p, return_probs=True)[1] * keys


def _assert_close(name, got, want, plain, allowed):
    assert got.shape == want.shape
    assert torch.equal(got.isnan(), want.isnan()), f"{name} has NaN in other places"
    assert torch.equal(got == -torch.inf, want == -torch.inf)
    known = want.isfinite()
    if not known.any():
        return
    plain_error = (plain.double() - want)[known].nan_to_num(0, 0, 0).abs().max()
    bound = (2 * plain_error + allowed).expand(want.shape)
    excess = ((got.double() - want).abs() / bound.clamp_min(1e-300))[known].max()
    assert excess <= 1, f"the error of {name} is {excess:.3g} times the bound"


def assert_attention(results, q, k, v, factor=None, **options):
    """`results` is `(out, lse, probs)`; the last two may be None."""
    out, lse, probs = results
    q, k, v = (t.detach() for t in (q, k, v))
    wide_options = widened(options)
    wide = q.double(), k.double(), v.double()
    want = _reference.attention(*wide, dropout_factor=factor, **wide_options)
    # Summed in another order than the reference, or in float64 it would seem to have no error.
    plain = _reference.attention(q.flip(3), k.flip(3), v, dropout_factor=factor, **options)
    assert out.dtype == q.dtype
    if want[2].numel() == 0:
        assert torch.equal(out, plain[0])
        assert lse is None or torch.allclose(lse.double(), want[1], rtol=1e-6, atol=0)
        return

    x = _reference.products(*wide[:2])
    scale = wide_options.pop("scale", None)
    cost = working_cost(
        x, {**wide_options, "scale": q.shape[-1] ** -0.5 if scale is None else scale}
    )
    tiny = torch.finfo(torch.float32).tiny
    if q.dtype == torch.float64:
        cost, tiny = cost * 2.0**-29 + 1e-14, 0
    p = want[2].nan_to_num(0)
    values = wide[2].nan_to_num(0).abs()
    summand = (p.unflatten(1, (v.shape[2], -1)).amax((2, 3)) * values.amax(3).transpose(1, 2)).max()
    weighted = _reference.weighted_values(p * cost, values)
    _assert_close("out", out, want[0], plain[0], ulp(summand, q.dtype) + weighted + tiny)
    assert not out[
        (want[2] == 0).all(-1).transpose(1, 2) & (want[1] == -torch.inf).transpose(1, 2)
    ].any()

    if lse is not None:
        assert lse.dtype == torch.promote_types(q.dtype, torch.float32)
        # Held to the working precision: the half types' own error would hide too much.
        base = _reference.attention(*(t.to(lse.dtype) for t in (q, k, v)), **options)[1]
        size = want[1].nan_to_num(0, 0, 0).abs().clamp_min(1)
        _assert_close("lse", lse, want[1], base, 4 * ulp(size, lse.dtype) + 4 * cost[..., 0])
    if probs is not None:
        assert probs.dtype == q.dtype
        _assert_close("probs", probs, want[2], plain[2], ulp(p, q.dtype) + p * cost + tiny)
        score = _reference.scores(x, **{n: o for n, o in wide_options.items() if n != "sink"})
        assert not probs[score == -torch.inf].any(), "hidden positions are exactly 0"


def check_attention(q, k, v, *, dropout_p=0.0, probs=False, **options):
    """Checks `warpmax.attention` and its `lse`. Returns out."""
    factor = dropout_factor((q.shape[0], q.shape[2], q.shape[1], k.shape[1]), dropout_p, q.device)
    torch.manual_seed(SEED)
    results = warpmax.attention(
        q, k, v, dropout_p=dropout_p, return_lse=True, return_probs=probs, **options
    )
    assert results[0].is_contiguous()
    assert_attention((*results, None)[:3], q, k, v, factor, **options)
    return results[0]
