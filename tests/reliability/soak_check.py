"""Holds one call's results against the reference, and many repeats of it against those."""

import torch
from accuracy import SEED, widened
from guard_bands import differentiate


def _results(function, grad, arguments):
    if arguments.get("dropout_p"):
        generators = torch.cuda.default_generators if grad.is_cuda else [torch.default_generator]
        generators[grad.device.index or 0].manual_seed(SEED)
    (out,), gradients = differentiate(function, [grad], arguments)
    return {"out": out, **{f"grad_{name}": value for name, value in gradients.items()}}


def _is_near(got, want, eps):
    """Row by row, so that one wrong tile shows. The random cases hold the documented bounds."""
    sizes = want.norm(dim=-1)
    return bool(
        ((got - want).norm(dim=-1) <= 8 * eps * (sizes + sizes.mean() + sizes.max() / 4)).all()
    )


def faults(function, reference, grad, arguments, repeats, unordered=()):
    """A line for each fault. Results are bitwise repeatable, but for the sums named `unordered`."""
    first = _results(function, grad, arguments)
    want = _results(reference, grad, widened(arguments))
    eps = max(2e-5, *(torch.finfo(t.dtype).eps for name, t in first.items() if name != "grad_sink"))
    if wrong := [name for name in first if not _is_near(first[name], want[name], eps)]:
        return [f"{', '.join(wrong)}: off the reference"]
    del want

    allowed = [2 * eps * t.abs().max().item() * (name in unordered) for name, t in first.items()]
    errors = []
    for _ in range(repeats):
        again = [t.detach() for t in _results(function, grad, arguments).values()]
        # In place, so that the next repeat does not find the right result in the memory it gets.
        torch._foreach_sub_(again, list(first.values()))
        errors += torch._foreach_norm(again, torch.inf)
    errors = torch.stack([error.double() for error in errors]).view(repeats, -1).cpu()
    counts = (~(errors <= torch.tensor(allowed))).sum(0).tolist()
    return [f"{name}: {n} of {repeats} wrong" for name, n in zip(first, counts, strict=True) if n]
