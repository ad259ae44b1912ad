"""Each rank's part on a 2 x 2 mesh, one rank at a time, so that one GPU can run it.

PyTorch's fake process group moves no data, so a call that needed a collective would be wrong here.
"""

import contextlib
import itertools
import subprocess
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import warpmax


@contextlib.contextmanager
def as_rank(rank, device):
    """Yields a function that gives this rank's DTensor of a whole tensor."""
    if device == "cuda":
        torch.cuda.init()  # or the mesh would choose a GPU by rank
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        mesh = init_device_mesh(device, (2, 2))
        yield lambda t, *placements: distribute_tensor(
            t.detach(), mesh, placements, src_data_rank=None
        )
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("dims", [(0, 2), (2, 2)], ids=["batch and heads", "heads twice"])
def test_parts_are_those_of_the_whole(device, dims):
    def run(q, k, v, grad):
        inputs = [t.requires_grad_() for t in (q, k, v)]
        out = warpmax.attention(*inputs, causal=True, hide=hide, alibi_slopes=slopes, **compact)
        return out, *torch.autograd.grad(out, inputs, grad)

    tensors = [torch.randn(2, 70, h, 64, device=device).bfloat16() for h in (8, 4, 4, 8)]
    hide, slopes = torch.rand(2, 8, 1, 70, device=device) < 0.3, torch.rand(2, 8, device=device)
    compact = {
        "ranges": torch.randint(70, (2, 8, 70, 2, 2), device=device).sort().values,
        "hide_blocks": torch.rand(8, 2, 2, device=device) < 0.3,
        "block_size": (64, 64),
    }
    wanted = run(*tensors)
    placements = [Shard(dim) for dim in dims]
    for rank in range(4):
        with as_rank(rank, device) as part:
            results = run(*(part(t, *placements) for t in tensors))
            for result, want in zip(results, wanted, strict=True):
                assert list(result.placements) == placements
                # A launch over fewer heads may sum in another order.
                want = part(want, *placements).to_local().float()
                error = (result.to_local() - want).norm()
                assert error <= torch.finfo(torch.bfloat16).eps * want.norm()


@pytest.mark.parametrize("op", ["softmax", "attention"])
@pytest.mark.parametrize("outer", [Shard(0), Replicate()], ids=["batch", "replicas"])
def test_ranks_share_a_dropout_mask_only_if_they_share_a_part(device, op, outer):
    masks = []
    for rank in range(4):
        with as_rank(rank, device) as part:
            torch.manual_seed(0)
            x = torch.zeros(2, 32, 32, 32, dtype=torch.bfloat16, device=device)
            if op == "softmax":
                probs = warpmax.softmax(part(x, outer, Shard(1)), dropout_p=0.5)
            else:
                q = part(x, outer, Shard(2))
                probs = warpmax.attention(q, q, q, dropout_p=0.5, return_probs=True)[1]
            masks.append(probs.to_local() != 0)
    alike = [(a, b) for a, b in itertools.combinations(range(4), 2) if masks[a].equal(masks[b])]
    assert alike == ([(0, 2), (1, 3)] if outer == Replicate() else [])


def test_ordinary_use_loads_neither_dtensor_nor_megatron():
    program = """
import sys, torch, warpmax
x = torch.nn.Parameter(torch.zeros(1, 2, 2, 2))
(warpmax.softmax(x, bias=x) + warpmax.attention(x, x, x)).sum().backward()
print([name for name in ("torch.distributed.tensor", "megatron") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
