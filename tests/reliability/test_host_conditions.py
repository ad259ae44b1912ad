"""What a caller's process may bring to a call: a small stack, freed storage or its own context."""

import ctypes
import subprocess
import sys

import pytest
import torch
from accuracy import assert_probabilities, check_softmax
from attention_accuracy import check_attention, make_qkv

import warpmax

SMALL_STACK = """
import threading, torch, warpmax

def work():
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        x, bias = (torch.randn(s, dtype=dtype, requires_grad=True) for s in ((3, 20_000), 20_000))
        q = torch.randn(1, 300, 2, 256, dtype=dtype, requires_grad=True)
        for softcap in (None, 5.0):
            warpmax.softmax(x, bias=bias, softcap=softcap).square().sum().backward()
            warpmax.attention(q, q, q, softcap=softcap).sum().backward()
    print("done")

threading.stack_size(128 * 1024)
threading.Thread(target=work).start()
"""


def test_a_thread_with_a_small_stack():
    assert subprocess.check_output([sys.executable, "-c", SMALL_STACK], text=True) == "done\n"


def freed(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "hide", "sink", "alibi_slopes"])
def test_freed_storage_is_refused(device, name, size):
    shapes = dict.fromkeys("qkv", (1, 4, 2, 8)) | {"bias": (4, 4), "sink": 2, "alibi_slopes": 2}
    given = {name: torch.ones(shape, device=device) for name, shape in shapes.items()}
    given["hide"] = given["bias"] < 0
    freed(given[name], size)
    with pytest.raises(ValueError, match=f"^{name} has a storage of {size} bytes"):
        warpmax.attention(**given)
    if name not in "qkv":
        with pytest.raises(ValueError, match=f"^{name} has a storage"):
            warpmax.softmax(torch.ones(2, 4, 4, device=device), **{name: given[name]})


def test_storage_that_is_freed_before_the_backward_pass(device):
    q, bias = torch.ones(1, 4, 2, 8, device=device).requires_grad_(), torch.ones(4, device=device)
    out = warpmax.attention(q, q, q, bias=bias)
    freed(bias)
    with pytest.raises(ValueError, match=r"^bias has a storage"):
        out.sum().backward()


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.cuda
@pytest.mark.parametrize("multiprocessors", [8, 32])
def test_a_green_context_stays_and_limits_clusters(multiprocessors):
    from torch.cuda.green_contexts import GreenContext

    qkv = make_qkv("cuda", torch.bfloat16, 2, 300, 300)
    x = torch.randn(3, 131_072, device="cuda")
    check_softmax(x)  # with the whole GPU's largest cluster
    primary = current_context()
    green = GreenContext.create(multiprocessors)
    green.set_context()
    try:
        context = current_context()
        assert context != primary
        check_attention(*qkv, causal=True)
        assert current_context() == context
        assert_probabilities(warpmax.softmax(x), x)
        assert current_context() == context
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    check_softmax(x)
