"""The sanitizers' driver and the soak leave out no kernel that was compiled, and no loop in one."""

import ctypes
import re
import subprocess
from pathlib import Path

import every_kernel
import pytest
import soak_cases
import torch
from guard_bands import differentiate
from run import CORRUPT_GROUPS
from torch.profiler import ProfilerActivity, profile

from warpmax._ops.extension import native

LIBRARY = native.__file__


def sanitizers_driver():
    every_kernel.run_groups("cuda", set(every_kernel.GROUPS) - set(CORRUPT_GROUPS))


def soak_once():
    for group in soak_cases.GROUPS.values():
        for calls, dtype in group:
            calls(
                "cuda", dtype, lambda call, _, grad, given, *__: differentiate(call, [grad], given)
            )
    torch.cuda.synchronize()


@pytest.fixture(params=[sanitizers_driver, soak_once])
def driver(request):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only a Hopper GPU runs every kernel")
    return request.param


def plain(name):
    """Demanglers differ in their spaces."""
    return name.replace(" ", "")


def compiled_kernels():
    """The extension holds each kernel's mangled name, to register it with the CUDA runtime."""
    names = re.findall(rb"(?<=\0)_ZN7warpmax\w*?kernel[IE]\w*(?=\0)", Path(LIBRARY).read_bytes())
    functions = {plain(torch._C._demangle(name.decode())) for name in names}
    return {name for name in functions if re.match(r"(void)?warpmax::(?!\w+::cuda_backend)", name)}


def loop_flags():
    """By name, the addresses of the flags of testing/loops.cuh."""
    lines = subprocess.check_output(["nm", "--demangle", "--defined-only", LIBRARY], text=True)
    offsets = {name: int(offset, 16) for offset, name in re.findall(r"(?m)^(\w+) . (.*)", lines)}
    base = ctypes.cast(ctypes.CDLL(LIBRARY).PyInit__C, ctypes.c_void_p).value - offsets["PyInit__C"]
    flags = {name: at for name, at in offsets.items() if "testing::loop_has_run<" in name}
    return {name: ctypes.c_void_p(base + at) for name, at in flags.items()}


def take_flag(address):
    """Reads it, and clears it."""
    runtime = ctypes.CDLL(LIBRARY)  # which finds the CUDA runtime that the extension uses
    value, zero, size, start = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t(4), ctypes.c_size_t()
    to_device, to_host = 1, 2
    assert runtime.cudaMemcpyFromSymbol(ctypes.byref(value), address, size, start, to_host) == 0
    assert runtime.cudaMemcpyToSymbol(address, ctypes.byref(zero), size, start, to_device) == 0
    return value.value


@pytest.mark.cuda
def test_every_kernel_is_launched(driver):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        driver()
    events = profiler.profiler.kineto_results.events()  # events() takes long over so many
    launched = {plain(event.name()) for event in events if "warpmax::" in event.name()}
    launched = {name for name in launched if "cuda_backend" not in name}
    compiled = compiled_kernels()
    assert launched
    assert sorted(launched - compiled) == []
    assert sorted(compiled - launched) == []


@pytest.mark.cuda
def test_every_loop_runs(driver):
    if not (flags := loop_flags()):
        pytest.skip("needs the instrumented build of `make reliability`")
    for address in flags.values():
        take_flag(address)
    driver()
    missed = [name for name, address in flags.items() if not take_flag(address)]
    assert not missed, "\n".join(missed)
