"""Worker processes that compile for a peer before the clock starts."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._inductor import config as inductor_config

from benchmarks.attention.cells import Cell
from benchmarks.attention.contenders import FLEX, flex, settings

# One core is left to the parent, and each worker holds a context and its inputs on the GPU.
WORKERS = max(1, min(15, (os.cpu_count() or 1) - 1))


def _start_worker() -> None:
    torch.set_num_threads(1)
    inductor_config.compile_threads = 1  # or each would start a pool of its own


def worker_pool(workers: int) -> ProcessPoolExecutor:
    """CUDA does not survive a fork."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)


def compile_flex(cell: Cell, device: str, backward: bool) -> str | None:
    """Returns the error, as the compiler's own cannot always be sent to the parent."""
    try:
        inputs = cell.inputs(device)
        inputs.require_grad(backward)
        with settings(FLEX, inputs):
            call = flex(inputs)
            assert call is not None
            out = call()
            if backward:
                torch.autograd.grad(out, inputs.leaves(), torch.randn_like(out), retain_graph=True)
    except Exception as error:
        return repr(error)[:200]
    finally:
        torch.cuda.empty_cache()
    return None
