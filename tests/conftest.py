import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings
from ranks import Ranks

from warpmax import _build_info
from warpmax._ops.attention import ATTENTION
from warpmax._ops.op import Op

HAS_CUDA = torch.cuda.is_available() and _build_info.WITH_CUDA

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers have the cores; idle OpenMP threads would spin on them

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU and a CUDA build")


def pytest_report_header():
    build = "CPU and CUDA" if _build_info.WITH_CUDA else "CPU-only"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return f"warpmax: {build} build, PyTorch {torch.__version__}, GPU: {gpu}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs a GPU and a CUDA build")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(device):
    """Processes on gloo, or on NCCL with a GPU each, unless `WARPMAX_SHARE_GPUS=1`."""
    with Ranks(device) as processes:
        yield processes


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(request):
    """Deterministic mode fills every `torch.empty` with NaN, so that an unwritten result shows.

    It also changes attention's backward pass. So only the ops' own tests get it, which run both
    passes, and all others get what users do.
    """
    torch.manual_seed(0)
    poisons = request.path.parent.name in ("softmax", "loss", "attention")
    torch.use_deterministic_algorithms(poisons, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("sm90", "sm80"))]
)
def backend(request, monkeypatch):
    """The device, with attention sent to each of its kernels in turn."""
    if request.param == "sm90" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("WARPMAX_ATTENTION_KERNEL", request.param)
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def attention_calls(monkeypatch):
    """A list of the calls that reach attention's op, each with its arguments."""
    calls, call = [], Op.__call__

    def recording(op, arguments):
        if op is ATTENTION:
            calls.append(SimpleNamespace(**op.defaults | arguments))
        return call(op, arguments)

    monkeypatch.setattr(Op, "__call__", recording)
    return calls
