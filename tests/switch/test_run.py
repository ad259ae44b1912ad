"""`python -m warpmax.run`, and its stand-in for flash-attn."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit
import pickle
import sys
from importlib import metadata

import flash_attn
import neighbour
import torch
from flash_attn.bert_padding import pad_input

torch.zeros(3).softmax(0)
print(__name__, sys.argv[1:], pad_input.__module__, metadata.version("flash-attn"))
print(metadata.packages_distributions()["flash_attn"], flash_attn.__version__)

class Checkpoint:
    pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Checkpoint())))))
sys.exit(3)
"""


def run(folder, script, *arguments, flags=(), **environment):
    (folder / "train.py").write_text(script)
    (folder / "neighbour.py").touch()
    command = [sys.executable, "-m", "warpmax.run", "--flash-attn", *flags]
    return subprocess.run(
        [*command, folder / "train.py", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_script_runs_as_it_would_alone_and_is_reported_on(tmp_path):
    finished = run(tmp_path, SCRIPT, "--force", "-h", "--f=3")
    assert finished.returncode == 3, finished.stderr
    assert finished.stdout.splitlines() == [
        "__main__ ['--force', '-h', '--f=3'] warpmax.flash_attn.bert_padding 2.8.3",
        "['flash_attn'] 2.8.3",
        "<class '__main__.Checkpoint'>",
    ]
    assert "softmax       1  PyTorch: not known to be faster on this device" in finished.stderr


def test_a_real_flash_attn_is_not_shadowed_and_only_rank_0_reports(tmp_path):
    (tmp_path / "flash_attn.py").write_text("print('the real one')")
    finished = run(tmp_path, "import flash_attn", RANK="1")
    assert finished.stdout == "the real one\n"
    assert "Ran on" not in finished.stderr


SPAWNS = """
import multiprocessing
import sys

import flash_attn
import torch

def work():
    with torch.profiler.profile() as profiler:
        torch.zeros(3).softmax(0)
    return flash_attn.__name__, "warpmax::softmax" in {event.name for event in profiler.events()}

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(*pool.apply_async(work).get(timeout=300))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_spawned_process_has_the_switch_and_the_stand_in(tmp_path, method):
    finished = run(tmp_path, SPAWNS, method, flags=["--force", "--"])
    assert finished.stdout == "warpmax.flash_attn True\n", finished.stderr


ON_DIFFUSERS_FLASH = """
import sys

import diffusers
import torch
from torch.profiler import profile

torch.manual_seed(0)
torch.set_default_device(sys.argv[1])
sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
model = diffusers.FluxTransformer2DModel(joint_attention_dim=8, pooled_projection_dim=8, **sizes)
inputs = [torch.randn(shape) for shape in [(2, 20, 64), (2, 5, 8), (2, 8), 2, (20, 3), (5, 3)]]

def results():
    out = model(*inputs).sample
    return out, *torch.autograd.grad(out.sin().mean(), model.parameters(), materialize_grads=True)

want = results()
model.set_attention_backend("flash")
with profile() as profiler:
    torch.testing.assert_close(results(), want, rtol=1e-4, atol=1e-4)
names = [event.name for event in profiler.events()]
print(names.count("warpmax::attention"), names.count("aten::scaled_dot_product_attention"))
"""


def test_diffusers_flash_back_end_gives_its_default_ones_results(device, tmp_path):
    pytest.importorskip("diffusers")
    finished = run(tmp_path, ON_DIFFUSERS_FLASH, device)
    assert finished.stdout == "2 0\n", finished.stderr
