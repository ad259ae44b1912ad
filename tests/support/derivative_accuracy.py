"""The accuracy contract of attention's other derivatives, against the float64 reference."""

import torch
from accuracy import SEED, ulp, widened
from attention_accuracy import dropout_factor

import warpmax
from warpmax import _reference
from warpmax._derivatives.names import INPUTS


def plain_attention(q, k, v, dropout_p=0.0, return_lse=False, **given):
    factor = dropout_factor((len(q), q.shape[2], q.shape[1], k.shape[1]), dropout_p, q.device)
    out, lse, _ = _reference.attention(q, k, v, **given, dropout_factor=factor)
    return (out, lse) if return_lse else out


def derivatives(function, arguments, directions, weight, constants):
    """The tangent, the gradients of its weighted sum, and those of a first gradient's."""
    names = [name for name in INPUTS if name in arguments and name not in constants]
    inputs = {name: arguments[name].detach().requires_grad_() for name in names}
    steps = {n: d.detach().to(inputs[n].dtype).requires_grad_() for n, d in directions.items()}
    weight = weight.detach().to(inputs["q"].dtype).requires_grad_()
    varied, along = tuple(inputs[name] for name in steps), tuple(steps.values())

    def call(*values):
        torch.manual_seed(SEED)
        return function(**arguments | inputs | dict(zip(steps, values, strict=True)))

    def gradients(title, results, by, grads):
        found = torch.autograd.grad(results, list(by.values()), grads, materialize_grads=True)
        return {f"{title} by {name}": t for name, t in zip(by, found, strict=True)}

    tangent = torch.func.jvp(call, varied, along)[1]
    by_steps = {f"{name}'s tangent": step for name, step in steps.items()}
    first = torch.autograd.grad(call(*varied), varied, weight, create_graph=True)
    return (
        {"the tangent": tangent.detach()}
        | gradients("the tangent", tangent, inputs | by_steps, weight)
        | gradients("the gradient", first, inputs | {"the weight": weight}, along)
    )


def assert_within_the_bound(
    arguments, ours=warpmax.attention, plain=plain_attention, along=INPUTS, constants=(), ulps=4
):
    dtype = arguments["q"].dtype
    directions = {n: torch.randn_like(arguments[n]).to(dtype) for n in along if n in arguments}
    rest = directions, torch.randn_like(ours(**arguments)), constants
    exact = derivatives(plain, widened(arguments), *rest)
    baseline = derivatives(plain, arguments, *rest)
    misses = []
    for name, got in derivatives(ours, arguments, *rest).items():
        want = exact[name]
        assert got.dtype == baseline[name].dtype
        # One input's share may cancel, where the terms that it sums do not.
        largest = max(want.abs().max(), exact["the tangent"].abs().max())
        plain_error = (baseline[name] - want).nan_to_num(0, 0, 0).abs().max()
        error, bound = (got - want).abs().max(), 3 * plain_error + ulps * ulp(largest, dtype)
        if not error <= bound:
            misses.append(f"{name} is off by {error:.3g}, over {bound:.3g}")
    assert not misses, "; ".join(misses)
