"""Long-lived processes that run a function together: on gloo or NCCL, over loopback."""

import contextlib
import datetime
import functools
import io
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh


class Ranks(contextlib.ExitStack):
    """A process starts when it is first needed."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.processes = device, []

    def run(self, function, *arguments, count=2):
        """Each rank's `function(mesh, *arguments)`."""
        return self._on_each(count, _call, self.device, function, arguments)

    def run_script(self, path):
        """What each of two ranks prints."""
        return self._on_each(2, _script, str(path))

    def _on_each(self, count, *task):
        may_share = os.environ.get("WARPMAX_SHARE_GPUS") == "1"
        if self.device == "cuda" and torch.cuda.device_count() < count and not may_share:
            pytest.skip(f"needs {count} GPUs, or WARPMAX_SHARE_GPUS=1")
        spawn = multiprocessing.get_context("spawn")
        for rank in range(len(self.processes), count):
            process = ProcessPoolExecutor(1, spawn, _start, (self.device, rank))
            self.processes.append(self.enter_context(process))
            if self.device == "cuda":  # after many NCCL groups, a process may never end by itself
                self.callback(process.submit, signal.raise_signal, signal.SIGKILL)
        # A new group each time, so that one failure cannot leave later tests out of step.
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            futures = [
                self.processes[rank].submit(_in_group, store, rank, count, *task)
                for rank in range(count)
            ]
            errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise AssertionError("\n".join(str(error.__cause__ or error) for error in errors))
        return [future.result() for future in futures]


def _start(device, rank):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if device == "cuda":
        # NCCL lets ranks share a GPU only if it takes them for different machines.
        machine, gpu = divmod(rank, torch.cuda.device_count())
        os.environ.update(NCCL_HOSTID=f"machine-{machine}", NCCL_NET="Socket")
        torch.cuda.set_device(gpu)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _in_group(store, rank, count, task, *arguments):
    join = functools.partial(
        distributed.init_process_group,
        init_method=store,
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=120),
    )
    try:
        return task(join, *arguments)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _call(join, device, function, arguments):
    join("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    result = function(init_device_mesh(device, (distributed.get_world_size(),)), *arguments)
    distributed.barrier()
    return result


def _script(join, path):
    with (
        mock.patch.object(distributed, "init_process_group", join),  # in torchrun's place
        mock.patch.object(sys, "argv", [path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()
