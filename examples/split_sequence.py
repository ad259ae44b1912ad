"""A long sequence split across ranks. An all-to-all trades tokens for heads, and a second trades
back, so no rank ever holds more than its share (the method of DeepSpeed-Ulysses).

    torchrun --standalone --nproc-per-node 2 examples/split_sequence.py [--device cuda]
"""

import argparse
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Shard

import warpmax

TOKENS, HEADS = 1, 2  # dimensions of [batch, tokens, heads, size]


def trade(x: Tensor, mesh: DeviceMesh, scatter: int, gather: int) -> Tensor:
    """Differentiable: sends each rank a slice of one dimension, and joins along another."""
    sent = torch.stack(x.chunk(mesh.size(), scatter))
    received = all_to_all_single(torch.empty_like(sent), sent, group=mesh.get_group())
    return torch.cat(received.unbind(), gather)


def split_attention(q: Tensor, k: Tensor, v: Tensor, mesh: DeviceMesh, **options: Any) -> Tensor:
    """Takes and returns this rank's tokens. The ranks must divide the tokens and the key heads."""
    # As DTensors, so that each rank takes its own heads' options and its own dropout mask.
    q, k, v = (
        DTensor.from_local(trade(t, mesh, HEADS, TOKENS), mesh, [Shard(HEADS)]) for t in (q, k, v)
    )
    return trade(warpmax.attention(q, k, v, **options).to_local(), mesh, TOKENS, HEADS)


def main(device: str) -> None:
    mesh = init_device_mesh(device, (distributed.get_world_size(),))

    def mine(x: Tensor) -> Tensor:
        return x.detach().chunk(mesh.size(), TOKENS)[mesh.get_rank()]

    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(1, 2048, 8, 32, device=device) for _ in range(4))
    parts = [mine(t).requires_grad_() for t in (q, k, v)]
    out = split_attention(parts[0], parts[1], parts[2], mesh, causal=True)
    out.backward(mine(grad))

    # Only this check needs the whole sequence.
    want = warpmax.attention(*(t.requires_grad_() for t in (q, k, v)), causal=True)
    gradients = torch.autograd.grad(want, (q, k, v), grad)
    torch.testing.assert_close(out, mine(want))
    torch.testing.assert_close([t.grad for t in parts], [mine(t) for t in gradients])
    print(f"rank {mesh.get_rank()}: output and gradient match one process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    main(device)
    distributed.destroy_process_group()
