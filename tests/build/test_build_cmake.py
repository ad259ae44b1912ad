"""CMake's choice of architectures and of nvcc, run as scripts so that nothing is compiled."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake")
MODULES = Path(__file__).parents[2] / "cmake"

pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs cmake")


@pytest.fixture
def cmake(tmp_path):
    def run(module, code, **variables):
        script = tmp_path / "script.cmake"
        script.write_text(
            f'cmake_minimum_required(VERSION 3.25)\ninclude("{MODULES / module}")\n{code}'
        )
        return subprocess.run([CMAKE, "-P", script], env=variables, capture_output=True, text=True)

    return run


@pytest.fixture
def architectures(cmake):
    def choose(named, visible):
        code = f"""
            warpmax_choose_architectures(chosen "{visible}")
            warpmax_cmake_architectures(spelled "${{chosen}}")
            message("${{spelled}}")
        """
        return cmake("architectures.cmake", code, TORCH_CUDA_ARCH_LIST=named)

    return choose


@pytest.mark.parametrize(
    ("named", "visible", "expected"),
    [
        ("", "", "80;90a-real"),
        ("", "8.6 9.0", "86-real;90-real"),
        ("native", "8.9", "89-real"),
        ("9.0a", "8.6", "90a-real"),
        (" 7.5 8.0;8.0,10.0f  12.0+PTX ", "", "80-real;100f-real;120"),
        ("", "7.5", ""),
    ],
)
def test_architectures(architectures, named, visible, expected):
    result = architectures(named, visible)
    assert (result.returncode, result.stderr.strip()) == (0, expected)


def test_a_misspelled_architecture_is_named(architectures):
    result = architectures("8.0 sm_90", "")
    assert result.returncode != 0
    assert "TORCH_CUDA_ARCH_LIST has 'sm_90'" in result.stderr


def toolkit(folder, release):
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'")
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.fixture
def find_nvcc(cmake, tmp_path):
    def find(torch_cuda, **variables):
        code = f"""
            set(Python_EXECUTABLE "{sys.executable}")
            set(TORCH_ROOT "{tmp_path}/site/torch")
            set(TORCH_VERSION 2.11.0)
            set(TORCH_CUDA_VERSION "{torch_cuda}")
            warpmax_find_nvcc(nvcc)
            message("${{nvcc}}")
        """
        return cmake("nvcc.cmake", code, **variables)

    return find


@pytest.mark.parametrize(
    ("release", "torch_cuda", "fault", "remedy"),
    [
        ("12.8", "13.0", "is nvcc 12.8, but PyTorch 2.11.0 is for CUDA 13.0", "nvvm]==13.0.*'"),
        ("13.0", "12.8", "is nvcc 13.0, but PyTorch 2.11.0 is for CUDA 12.8", "a PyTorch for CUDA"),
        ("12.8", "12.8", "is nvcc 12.8, but the kernels need 13", "a PyTorch for CUDA 13"),
        ("12.8", "", "is nvcc 12.8, but the kernels need 13", "Set CUDA_HOME"),
        ("unknown", "13.0", "does not answer --version", "Set CUDA_HOME"),
    ],
)
def test_an_unusable_nvcc_is_named(find_nvcc, tmp_path, release, torch_cuda, fault, remedy):
    nvcc = toolkit(tmp_path, release)
    result = find_nvcc(torch_cuda, CUDACXX=f"{nvcc} -lineinfo")
    assert result.returncode != 0
    assert f"{nvcc} {fault}" in result.stderr
    assert remedy in result.stderr


def test_cuda_home_comes_first_and_may_be_another_minor_version(find_nvcc, tmp_path):
    home = toolkit(tmp_path / "home", "13.2")
    toolkit(tmp_path / "path", "13.0")
    result = find_nvcc("13.0", CUDA_HOME=tmp_path / "home", PATH=tmp_path / "path/bin")
    assert result.stderr.strip() == home


def test_nvcc_from_pypi_stands_in_for_an_unusable_one(find_nvcc, tmp_path):
    # A version that no real toolkit on this machine has.
    old, ours = toolkit(tmp_path / "home", "12.8"), toolkit(tmp_path / "site/nvidia/cu13", "99.0")
    result = find_nvcc("99.0", CUDA_HOME=tmp_path / "home")
    assert result.stderr.strip() == ours
    assert f"cannot use {old}" in result.stdout
