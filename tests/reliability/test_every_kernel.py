"""The sanitizers' driver leaves out no kernel that was compiled."""

import re
from pathlib import Path

import pytest
import torch
from every_kernel import GROUPS, run_groups
from torch.profiler import ProfilerActivity, profile

from warpmax import _extension


def plain(name):
    """Demanglers differ in their spaces."""
    return name.replace(" ", "")


def compiled_kernels():
    """The extension holds each kernel's mangled name, to register it with the CUDA runtime."""
    binary = Path(_extension.native.__file__).read_bytes()
    names = re.findall(rb"(?<=\0)_ZN7warpmax\w*?kernel[IE]\w*(?=\0)", binary)
    functions = {plain(torch._C._demangle(name.decode())) for name in names}
    return {name for name in functions if re.match(r"(void)?warpmax::(?!\w+::cuda_backend)", name)}


@pytest.mark.cuda
def test_the_driver_launches_every_kernel():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only a Hopper GPU runs every kernel")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_groups("cuda", set(GROUPS) - {"crowded", "corrupt"})
    events = profiler.profiler.kineto_results.events()  # events() takes long over so many
    launched = {plain(event.name()) for event in events if "warpmax::" in event.name()}
    compiled = compiled_kernels()
    assert launched
    assert sorted(launched - compiled) == []
    assert sorted(compiled - launched) == []
