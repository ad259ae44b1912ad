"""A step through both ops, forward and backward, that is bitwise repeatable."""

import torch
from accuracy import randn, random_mask

import warpmax


def make_inputs(device):
    """On a GPU they are large enough for persistent blocks to count their items in a workspace."""
    batch, length = (8, 600) if device == "cuda" else (1, 80)
    tokens = randn(3, batch, length, 8, 64, device=device, dtype=torch.bfloat16, spread=1)
    return [*tokens, random_mask(length, length, device=device)]


def step(q, k, v, hide):
    """All its results, end to end in one tensor."""
    q, k, v = leaves = [t.detach().requires_grad_() for t in (q, k, v)]
    offsets = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    packed = [t.flatten(0, 1) for t in leaves]
    results = [
        warpmax.attention(q, k, v, hide=hide, deterministic=True),
        warpmax.attention(q[:, :1], k, v, deterministic=True),  # splits the keys
        warpmax.attention_varlen(
            *packed, offsets, offsets, *hide.shape, causal=True, deterministic=True
        ),
        warpmax.softmax(q, causal=True),
        warpmax.softmax(k.flatten(1)[:, :100_000]),  # takes a cluster
    ]
    gradients = torch.autograd.grad(results, leaves, [result.detach() for result in results])
    return torch.cat([t.detach().flatten() for t in (*results, *gradients)])
