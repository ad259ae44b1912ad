"""Our `scaled_dot_product_attention` under PyTorch's context parallelism, on several processes."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor.experimental import _attention as pytorch
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close

import warpmax
from warpmax.transformers._forward import attention_forward


class Attention(torch.nn.Module):
    def forward(self, q, k, v, causal):
        return warpmax.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=0.3, enable_gqa=True
        )


def whole_call(mesh, causal):
    """q, k, v and the gradient of the result; then the result and the three gradients."""
    given = [torch.randn(2, h, 24, 8, device=mesh.device_type).double() for h in (4, 2, 2, 4)]
    return given + differentiated(Attention(), given, causal)


def differentiated(module, given, causal):
    inputs = [t.detach().requires_grad_() for t in given[:3]]
    out = module(*inputs, causal)
    return [out.detach(), *torch.autograd.grad(out, inputs, given[3])]


def check_context(mesh, balanced, rotate_method):
    options = pytorch._cp_options
    with mock.patch.multiple(options, enable_load_balance=balanced, rotate_method=None):
        pytorch.set_rotate_method(rotate_method)
        for causal in (True, False):
            tensors = [t.clone() for t in whole_call(mesh, causal)]
            with pytorch.context_parallel(mesh, buffers=tensors, buffer_seq_dims=[2] * 8):
                assert tensors[0].shape[2] == 24 // mesh.size()
                got, want = differentiated(Attention(), tensors, causal), tensors[4:]
                assert_close(got, want)
            assert_close(differentiated(Attention(), tensors, causal), tensors[4:])


@pytest.mark.parametrize(
    ("count", "balanced", "rotate_method"),
    [(2, True, "allgather"), (3, True, "alltoall"), (3, False, "allgather")],
)
def test_context_gives_the_whole_result(ranks, count, balanced, rotate_method):
    ranks.run(check_context, balanced, rotate_method, count=count)


def check_module(mesh):
    tensors = whole_call(mesh, True)
    style = pytorch._ContextParallel(2, pytorch._ContextParallel.AttentionType.SDPA)
    module = parallelize_module(Attention(), mesh, style)
    balancer = pytorch._HeadTailLoadBalancer(24, mesh.size(), mesh.device_type)
    parts = pytorch._context_parallel_shard(mesh, tensors, [2] * 8, balancer)
    pytorch._enable_context_parallel_dispatcher()
    try:
        assert_close(differentiated(module, parts, True), parts[4:])
    finally:
        pytorch._disable_context_parallel_dispatcher()


def test_form_for_modules_gives_the_whole_result(ranks):
    ranks.run(check_module)


def check_refusals(mesh):
    q = torch.randn(1, 2, 8, 4, device=mesh.device_type)
    with pytorch.context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]):
        with pytest.raises(NotImplementedError, match="attn_mask"):
            warpmax.scaled_dot_product_attention(q, q, q, q.new_zeros(4, 4))
        with pytest.raises(NotImplementedError, match="context_parallel"):
            attention_forward(torch.nn.Identity(), q, q, q, None)


def test_masks_and_the_transformers_adapter_are_refused(ranks):
    ranks.run(check_refusals)
