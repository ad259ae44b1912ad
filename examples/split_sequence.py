"""Causal attention over a long sequence, of which each rank holds only its share.

torchrun --standalone --nproc-per-node 2 examples/split_sequence.py [--device cuda]
"""

import argparse

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh

import warpmax


def main(device: str) -> None:
    mesh = init_device_mesh(device, (distributed.get_world_size(),))

    def mine(x: Tensor) -> Tensor:
        """An early chunk and a late one, so that all ranks have equal work."""
        chunks = x.detach().chunk(2 * mesh.size(), dim=1)
        return torch.cat([chunks[mesh.get_rank()], chunks[-1 - mesh.get_rank()]], dim=1)

    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(1, 1024 * mesh.size(), 8, 32, device=device) for _ in range(4))
    parts = [mine(t).requires_grad_() for t in (q, k, v)]
    out = warpmax.distributed.attention(
        parts[0], parts[1], parts[2], mesh.get_group(), layout="zigzag", causal=True
    )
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
