"""Real installs of the last commit, as users make them. Run by `make test-install`.

It needs the package index, micromamba, `unshare` and about 30 GB of temporary space.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPU_ONLY = {"CMAKE_ARGS": "-DWARPMAX_CUDA=OFF"}
# Runs a command as on a machine with no toolkit. The mount is private to that command.
WITHOUT_TOOLKIT = [
    *("env", "-u", "CUDA_HOME", "-u", "CUDA_PATH", "-u", "CUDACXX", "PATH=/usr/bin:/bin"),
    *("unshare", "--map-root-user", "--mount", "sh", "-ec"),
    'if [ -d /usr/local/cuda ]; then mount -t tmpfs none /usr/local/cuda; fi; exec "$@"',
    "sh",
]


def run(*command, cwd="/", succeeds=True, **variables):
    """Its output, which is also printed as it comes."""
    lines = []
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    assert (process.returncode == 0) == succeeds, command
    return "".join(lines)


class Environment:
    def __init__(self, prefix):
        self.python = prefix / "bin" / "python"

    def pip(self, *arguments, **options):
        return run(self.python, "-m", "pip", *arguments, **options)

    def torch(self):
        """Its version, and a date that any reinstallation changes."""
        program = "import os, torch; print(torch.__version__, os.stat(torch.__file__).st_ctime_ns)"
        return run(self.python, "-c", program).splitlines()[-1].split()

    def check_warpmax(self):
        report = run(self.python, "-m", "warpmax")
        assert f" in {self.python.parents[1]}/" in report
        assert "self-check   passed" in report
        return report

    def check_refusal_and_mend(self, built_for, cwd):
        error = run(self.python, "-c", "import warpmax", succeeds=False)
        assert f"built for PyTorch {built_for}, but PyTorch {self.torch()[0]} is" in error
        run("sh", "-c", error.splitlines()[-1], cwd=cwd, **CPU_ONLY)
        self.check_warpmax()


@pytest.fixture(scope="module", autouse=True)
def work(tmp_path_factory):
    """Holds pip's cache and builds too, so that no earlier run's wheel is used."""
    folder = tmp_path_factory.mktemp("installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))
        patch.setenv("PIP_CACHE_DIR", str(folder / "pip-cache"))
        patch.setenv("PIP_COMPILE", "0")
        patch.delenv("PYTHONPATH", raising=False)
        yield folder


def new_folder(work):
    return Path(tempfile.mkdtemp(dir=work))


def venv(prefix, *requirements):
    run(sys.executable, "-m", "venv", prefix)
    environment = Environment(prefix)
    if requirements:
        environment.pip("install", "--quiet", "--upgrade", *requirements)
    return environment


def conda(prefix, *packages):
    run("micromamba", "create", "-yq", "--prefix", prefix, "--channel", "conda-forge", *packages)
    return Environment(prefix)


@pytest.fixture(scope="module")
def oldest(work):
    """PyTorch 2.11, with the pip that Python came with."""
    yield venv(work / "oldest", "torch==2.11.0")
    shutil.rmtree(work / "oldest")


@pytest.fixture
def scratch(work):
    folder = new_folder(work)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def checkout(work):
    folder = new_folder(work)
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture
def sdist(work, checkout):
    run(venv(new_folder(work), "build").python, "-m", "build", "--sdist", checkout)
    (archive,) = checkout.glob("dist/*.tar.gz")
    return archive


def test_wheel_for_the_newest_pytorch_with_nvcc_from_pypi(scratch, checkout, oldest):
    builder = venv(scratch / "builder", "pip", "torch")
    newest, _ = builder.torch()
    build = [builder.python, "-m", "pip", "wheel", "-v", "--no-deps", "-w", scratch, checkout]
    log = run(*WITHOUT_TOOLKIT, *build, TORCH_CUDA_ARCH_LIST="9.0a")
    assert "nvidia/cu13/bin/nvcc" in log
    (wheel,) = scratch.glob("*.whl")
    assert wheel.stat().st_size < 40e6

    # Nothing may lead back to where it was built.
    shutil.rmtree(scratch / "builder")
    moved = checkout.rename(checkout.with_suffix(".moved"))
    elsewhere = venv(scratch / "elsewhere", wheel)
    assert "architectures  9.0a" in elsewhere.check_warpmax()
    run(*WITHOUT_TOOLKIT, elsewhere.python, "-m", "warpmax")
    shutil.copy(ROOT / "examples" / "sdpa_drop_in.py", scratch)
    run(elsewhere.python, "sdpa_drop_in.py", cwd=scratch)

    before = oldest.torch()
    oldest.pip("uninstall", "--yes", "warpmax")
    oldest.pip("install", wheel)
    oldest.check_refusal_and_mend(newest, cwd=moved)
    assert oldest.torch() == before


@pytest.mark.parametrize("route", ["checkout", "sdist", "git"])
def test_builds_against_the_installed_pytorch_and_keeps_it(route, request, oldest):
    source = request.getfixturevalue("sdist" if route == "sdist" else "checkout")
    before = oldest.torch()
    oldest.pip("uninstall", "--yes", "warpmax")
    oldest.pip("install", f"git+{source.as_uri()}" if route == "git" else source, **CPU_ONLY)
    assert oldest.torch() == before
    oldest.check_warpmax()


def test_brings_pytorch_if_there_is_none(scratch, sdist):
    empty = venv(scratch, "pip")
    empty.pip("install", sdist, **CPU_ONLY)
    empty.check_warpmax()


def test_brings_pytorch_and_its_nvcc_together(scratch, checkout):
    install = [venv(scratch).python, "-m", "pip", "install", "-v", checkout]
    stop_at_first_kernel = "-DCMAKE_CUDA_COMPILER_LAUNCHER=false"
    settings = {"TORCH_CUDA_ARCH_LIST": "8.0", "CMAKE_ARGS": stop_at_first_kernel}
    log = run(*WITHOUT_TOOLKIT, *install, succeeds=False, **settings)
    (major_minor,) = re.findall(r"warpmax: PyTorch \S+\+cu(\d+)", log)
    assert re.findall(r"CUDA compiler identification is NVIDIA (\d+)\.(\d)", log) == [
        (major_minor[:-1], major_minor[-1])
    ]
    assert "Building CUDA object" in log


def test_cpu_only_pytorch(scratch, checkout):
    environment = conda(scratch / "conda", "python=3.13", "pip", "pytorch-cpu")
    before = environment.torch()
    environment.pip("install", checkout)
    assert environment.torch() == before
    assert "this build is CPU-only" in environment.check_warpmax()


def test_too_old_a_pytorch_is_named_and_kept(scratch, checkout):
    environment = conda(scratch / "conda", "python=3.13", "pip", "pytorch-cpu=2.10")
    before = environment.torch()
    assert "will not replace" in environment.pip("install", checkout, succeeds=False)
    assert environment.torch() == before


def test_unusable_nvcc_is_named_before_compiling(scratch, checkout, oldest):
    conda(scratch / "cuda", "cuda-nvcc-tools=12")
    install = [oldest.python, "-m", "pip", "install", checkout]
    log = run(*WITHOUT_TOOLKIT, "env", f"CUDA_HOME={scratch}/cuda", *install, succeeds=False)
    assert f"{scratch}/cuda/bin/nvcc is nvcc 12." in log
    assert not list(checkout.rglob("*.cpp.o"))
