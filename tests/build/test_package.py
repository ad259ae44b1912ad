"""Importing, and the CPU's other instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_import_under_another_pytorch_names_both_and_the_remedy():
    program = "import torch; torch.__version__ = '9.9.9'; import warpmax"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"built for PyTorch {torch.__version__}, but PyTorch 9.9.9 is installed" in error
    assert "pip install" in error


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_older_instruction_sets(capability):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has only the baseline kernels, which the other tests run")
    program = """
import torch, test_attention_gradients, test_attention_parity, test_softmax_parity
import test_log_softmax, test_loss_parity
for dtype in test_softmax_parity.ALL_TYPES:
    for keys in (1, 9, 64, 197, 16392):
        test_softmax_parity.test_lengths("cpu", dtype, keys)
        test_log_softmax.test_lengths("cpu", dtype, keys)
        test_loss_parity.test_vocabularies("cpu", dtype, keys)
    test_attention_parity.test_head_sizes("cpu", dtype, 13, 50)
    test_attention_gradients.test_head_sizes("cpu", dtype, 13, 50)
print(torch.backends.cpu.get_cpu_capability())
"""
    folders = (str(Path(__file__).parents[1] / name) for name in ("softmax", "loss", "attention"))
    path = os.pathsep.join([*folders, *sys.path])
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability, "PYTHONPATH": path}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip().lower() == capability
