"""`python -m warpmax`."""

import re
import runpy

import pytest
import torch

import warpmax
from warpmax import _build_info
from warpmax._diagnostics import kernels, self_check


@pytest.fixture
def report(capsys):
    def run():
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("warpmax", run_name="__main__")
        return stop.value.code, capsys.readouterr().out

    return run


def test_versions_and_a_passing_check(report):
    status, text = report()
    assert status == 0
    for fact in (warpmax.__version__, torch.__version__, _build_info.ARCHITECTURES, "passed"):
        assert fact in text


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda out: out * 1.1, "the result is off by 1.0e-01"),
        (lambda out: out * torch.nan, "the result is off by nan"),
        (lambda out: out * 2 - out.detach(), "the gradient of q is off"),
        (lambda out: out.view(7), "raised: shape"),
    ],
)
def test_a_broken_kernel_fails_the_check(report, monkeypatch, spoil, complaint):
    monkeypatch.setattr(
        self_check, "attention", lambda *qkv, **options: spoil(warpmax.attention(*qkv, **options))
    )
    status, text = report()
    assert status == 1
    assert "FAILED" in text
    assert f"attention in torch.float32{' ' if 'raised' in complaint else ': '}{complaint}" in text


def test_gpus_are_listed_with_their_kernels(report, monkeypatch):
    gpus = [(9, 0), (8, 6), (7, 5)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", "GPU {}".format)
    monkeypatch.setattr(_build_info, "ARCHITECTURES", "9.0a")
    monkeypatch.delenv("WARPMAX_ATTENTION_KERNEL", raising=False)
    checked = []
    monkeypatch.setattr(self_check, "failures", lambda device: checked.append(device) or [])

    hopper, ampere, turing = re.split(r"\ncuda:\d", report()[1])[1:]
    assert checked == ["cpu", "cuda:0"]
    assert "sm90 (TMA and wgmma)" in hopper
    assert "this build lacks 8.6" in ampere
    assert "pip install" in ampere
    assert "need compute capability 8.0" in turing


@pytest.mark.parametrize(
    ("architectures", "gpu", "code"),
    [
        ("8.0+PTX 9.0a", (8, 9), "sm_80"),
        ("8.0+PTX 9.0a", (9, 0), "sm_90a"),
        ("8.0+PTX 9.0a", (12, 0), "compute_80"),
        ("8.0 8.6", (8, 9), "sm_86"),
        ("10.0f", (10, 3), "sm_100f"),
        ("10.0a", (10, 3), None),
        ("10.0f+PTX 9.0a+PTX 8.0", (12, 0), None),
        ("8.6+PTX", (8, 0), None),
        ("", (9, 0), None),
    ],
)
def test_gpu_code(architectures, gpu, code):
    found = kernels.gpu_code(architectures.split(), gpu)
    assert (found and found.split()[0]) == code


@pytest.mark.parametrize(
    ("architectures", "gpu", "switch", "kernel"),
    [
        ("9.0", (9, 0), "", "sm90"),
        ("9.0a", (9, 0), "sm80", "sm80"),
        ("8.0+PTX", (9, 0), "sm90", "sm80"),
        ("8.0+PTX 9.0a", (10, 0), "", "sm80"),
    ],
)
def test_half_attention_kernel(monkeypatch, architectures, gpu, switch, kernel):
    monkeypatch.setenv("WARPMAX_ATTENTION_KERNEL", switch)
    assert kernels.half_attention_kernel(architectures.split(), gpu).startswith(kernel)
