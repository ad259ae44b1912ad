"""The accuracy contract of attention's gradients, as assertions against the float64 reference."""

import contextlib

import torch
from accuracy import SEED, randn, ulp, widened, working_cost
from attention_accuracy import dropout_factor, make_qkv
from guard_bands import differentiate

import warpmax
from warpmax import _reference


def gradients(function, grads, **arguments):
    return differentiate(function, grads, arguments)[1]


def flipped_reference(q, k, v, **options):
    """Summed in another order than the reference, or in float64 it would seem to have no error."""
    out, lse, _ = _reference.attention(q.flip(3), k.flip(3), v.flip(3), **options)
    return out.flip(3), lse


def assert_gradients(all_got, grads, q, k, v, factor=None, **options):
    inputs = {"q": q, "k": k, "v": v, **options}
    wide = widened(inputs)
    want = gradients(_reference.attention, grads, dropout_factor=factor, **wide)
    plain = gradients(flipped_reference, grads, dropout_factor=factor, **inputs)
    p = _reference.attention(dropout_factor=factor, **wide)[2]

    allowed = dict.fromkeys(want, 0)
    if p.numel():
        # Each gradient is a sum of the terms p * grad_p and p * sum(p * grad_p), times an input.
        term = (p * _reference.products(grads[0].double(), wide["v"]).abs()).sum(-1).max()
        if len(grads) > 1:
            term = term + grads[1].abs().max()
        scale = options.get("scale", q.shape[-1] ** -0.5)
        summands = {
            "q": term * abs(scale) * k.abs().max(),
            "k": term * abs(scale) * q.abs().max(),
            "v": p.max() * grads[0].abs().max(),
        }
        rules = {name: value for name, value in wide.items() if name not in summands}
        cost = working_cost(
            _reference.products(wide["q"], wide["k"]), {**rules, "scale": scale}
        ).max()
        if q.dtype == torch.float64:
            cost = cost * 2.0**-29 + 1e-14
        for name in want:
            summand = summands.get(name, term)
            coarser = max(q.dtype, inputs[name].dtype, key=lambda t: torch.finfo(t).eps)
            allowed[name] = ulp(summand, coarser) + cost * summand.maximum(want[name].abs().max())

    for got in all_got:
        for name, exact in want.items():
            assert got[name].dtype == inputs[name].dtype
            assert got[name].shape == exact.shape
            if exact.numel():
                bound = (
                    3 * (plain[name].double() - exact).nan_to_num(0, 0, 0).abs().max()
                    + allowed[name]
                )
                error = (got[name].double() - exact).abs().max()
                assert error <= bound, (
                    f"the gradient of {name} is off by {error:.3g}, over {bound:.3g}"
                )
        unseen = (p == 0).all(2).unflatten(1, (k.shape[2], -1)).all(2).transpose(1, 2)
        assert not got["v"][unseen].any()
        assert factor is not None or not got["k"][unseen].any()


@contextlib.contextmanager
def order_left_to_the_call():
    """The ops' tests run in PyTorch's deterministic mode, which would decide for every call."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=True)


def check_gradients(q, k, v, *, dropout_p=0.0, through_lse=False, **options):
    """Returns the gradients of the deterministic run."""
    batch, queries, heads, _ = q.shape
    factor = dropout_factor((batch, heads, queries, k.shape[1]), dropout_p, q.device)
    grads = [make_qkv(q.device, q.dtype, batch, queries, 1, heads, size=v.shape[3])[0]]
    if through_lse:
        grads.append(randn(batch, heads, queries, device=q.device, dtype=q.dtype, spread=1))

    def ours(**arguments):
        torch.manual_seed(SEED)
        return warpmax.attention(**arguments, dropout_p=dropout_p, return_lse=True)

    modes = (False, True) if q.is_cuda else (True,)
    with order_left_to_the_call():
        got = [gradients(ours, grads, q=q, k=k, v=v, deterministic=m, **options) for m in modes]
    assert_gradients(got, grads, q, k, v, factor, **options)
    return got[-1]
