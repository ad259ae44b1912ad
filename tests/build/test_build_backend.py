"""What the build backend asks for, and how many jobs it runs. Real installs: tests/install."""

import os
import sys
import venv
from pathlib import Path

import pytest

from build_backend import hooks, jobs, nvcc, target

GIB = 1 << 30
TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def small_torch(version, cuda):
    return {
        "torch/__init__.py": f"from . import cuda, version\n__version__ = {version!r}",
        "torch/version.py": f"cuda = {cuda!r}",
        "torch/cuda.py": "def is_available(): return False",
        "torch/utils/cpp_extension.py": "def include_paths(): return []",
    }


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty environment's packages, hidden as pip hides them, with no GPU and no nvcc."""
    venv.create(tmp_path / "target", symlinks=True)
    (packages,) = tmp_path.glob("target/lib/*/site-packages")
    hide = f"import sys; sys.path.remove({str(packages)!r})"
    write(tmp_path, {"pip-build-env-1/site/sitecustomize.py": hide})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "pip-build-env-1/site"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "target/bin/python"))
    for name in ("CMAKE_ARGS", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(nvcc.gpu, "is_present", lambda: False)
    monkeypatch.setattr(
        nvcc.shutil, "which", lambda file: file.startswith(str(tmp_path)) and Path(file).exists()
    )
    return packages


def test_the_targets_pytorch_is_seen_through_the_isolation(site):
    write(site, small_torch("2.11.0+cu130", "13.0"))
    assert target.installed_torch() == (str(site / "torch"), "2.11.0+cu130", "13.0")
    assert target.python_with_torch()[:3] == ["env", "-u", "PYTHONPATH"]
    assert hooks.missing_requirements() == []


def test_without_isolation_pythonpath_is_kept(site, tmp_path, monkeypatch):
    write(tmp_path / "modules", small_torch("2.12.0", None))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
    assert target.installed_torch().version == "2.12.0"
    assert target.python_with_torch() == [sys.executable]


def test_a_missing_pytorch_is_asked_for_as_the_package_asks(site):
    (requirement,) = hooks.missing_requirements()
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'\ndependencies = ["{requirement}"]' in project
    assert target.python_with_torch() == [sys.executable]


@pytest.mark.parametrize("version", ["2.9.1", "2.10.0+cpu", "2.11.0a0+git1234"])
def test_a_pytorch_that_pip_would_replace_stops_the_build(site, version):
    write(site, small_torch(version, None))
    with pytest.raises(SystemExit, match="will not replace") as error:
        hooks.missing_requirements()
    assert version in str(error.value)


def test_a_broken_pytorch_stops_the_build(site):
    write(site, {"torch/__init__.py": "import a_missing_library"})
    with pytest.raises(SystemExit, match="fails to import"):
        hooks.missing_requirements()


@pytest.mark.parametrize(
    ("torch", "expected"),
    [
        (small_torch("2.16.0+cu132", "13.2"), [f"{TOOLKIT}==13.2.*"]),
        (small_torch("2.11.0+cu128", "12.8"), []),
        (small_torch("2.11.0+cpu", None), []),
        ({}, ["torch>=2.11,==2.*", TOOLKIT]),
    ],
)
def test_a_gpu_brings_the_nvcc_that_matches_pytorch(site, monkeypatch, torch, expected):
    write(site, torch)
    monkeypatch.setattr(nvcc.gpu, "is_present", lambda: True)
    assert hooks.missing_requirements() == expected


@pytest.mark.parametrize(
    ("name", "value", "brings"),
    [
        ("CMAKE_ARGS", "-DWARPMAX_STRICT=ON -DWARPMAX_CUDA=ON", True),
        ("CMAKE_ARGS", "-DWARPMAX_CUDA=OFF", False),
        ("CMAKE_ARGS", "-DCMAKE_CUDA_COMPILER=/opt/nvcc", False),
        ("CMAKE_ARGS", "-DCMAKE_CUDA_COMPILER_LAUNCHER=ccache", True),
        ("CUDACXX", "/opt/nvcc", False),
        ("CUDA_HOME", "{}/toolkit", False),
        ("CUDA_HOME", "{}/removed", True),
    ],
)
def test_named_architectures_bring_nvcc_if_none_is_there(site, monkeypatch, name, value, brings):
    write(site, {"toolkit/bin/nvcc": ""})
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a")
    monkeypatch.setenv(name, value.format(site))
    assert nvcc.requirements("13.0") == [f"{TOOLKIT}==13.0.*"] * brings


@pytest.mark.parametrize(
    ("max_jobs", "room_for", "expected"),
    [("", 99, 16), ("4", 99, 4), ("32", 99, 32), ("", 5.9, 5), ("8", 3, 3), ("", 0.1, 1)],
)
def test_jobs(monkeypatch, max_jobs, room_for, expected):
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(jobs, "usable_memory", lambda: int(room_for * jobs.BYTES_PER_JOB))
    assert jobs.count() == expected


def test_bad_max_jobs(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(SystemExit, match="MAX_JOBS got 'many'"):
        jobs.count()


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {}, 64),
        ("0::/", {"memory.max": 8 * GIB}, 8),
        ("0::/job/step", {"job/memory.max": 4 * GIB, "job/step/memory.max": "max"}, 4),
        ("0::/job", {"job/memory.max": 128 * GIB, "other/memory.max": GIB}, 64),
        ("4:memory:/docker/1\n1:cpu:/", {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_usable_memory(tmp_path, groups, limits, expected):
    meminfo = f"MemTotal:       {99 << 20} kB\nMemAvailable:   {64 << 20} kB\n"
    write(tmp_path, {"proc/meminfo": meminfo, "proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", {name: f"{limit}\n" for name, limit in limits.items()})
    assert jobs.usable_memory(tmp_path) == expected * GIB
