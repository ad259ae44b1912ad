"""Tensor parallelism: each rank holds some heads, and attention itself communicates nothing.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py [--device cuda]
"""

import argparse
import copy

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import warpmax

WIDTH, HEAD_SIZE = 256, 32


class SelfAttention(nn.Module):
    """Written for one device."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_SIZE)) for layer in (self.q, self.k, self.v))
        return self.out(warpmax.attention(q, k, v, causal=True).flatten(2))


def main(device: str) -> None:
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    torch.manual_seed(0)
    whole = SelfAttention().to(device)
    x = torch.randn(2, 128, WIDTH, device=device, requires_grad=True)

    # q, k and v stay DTensors, sharded by head.
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    sharded = parallelize_module(copy.deepcopy(whole), mesh, {**plan, "out": RowwiseParallel()})

    out, want = sharded(x), whole(x)
    torch.testing.assert_close(out, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, want)))
    print(f"rank {mesh.get_rank()}: output and gradient match one process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    main(device)
    distributed.destroy_process_group()
