"""What `every_kernel.py` and the soak need to reach the tangent kernels."""

import torch

SIZES = [(64, 64), (128, 128)]


def served(every_options):
    """The second derivative's kernels take no softcap."""
    return [{n: value for n, value in each.items() if n != "softcap"} for each in every_options]


def with_tangent(function):
    """Gives the result's tangent instead, so that its gradient runs all three kernels."""

    def tangent(q, k, v, **options):
        direction = tuple(t.detach().flip(-1) for t in (q, k, v))
        return torch.func.jvp(lambda *qkv: function(*qkv, **options), (q, k, v), direction)[1]

    return tangent
