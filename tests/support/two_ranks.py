"""Two long-lived processes that run a function together, on gloo over loopback."""

import contextlib
import datetime
import functools
import io
import multiprocessing
import os
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh


class Pair(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        spawn = multiprocessing.get_context("spawn")
        self.ranks = [self.enter_context(ProcessPoolExecutor(1, spawn, _start)) for _ in range(2)]

    def run(self, function, *arguments):
        """Each rank's `function(mesh, *arguments)`."""
        return self._on_both(_call, function, arguments)

    def run_script(self, path):
        """What each rank prints."""
        return self._on_both(_script, str(path))

    def _on_both(self, *task):
        # A new group each time, so that one failure cannot leave later tests out of step.
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            futures = [r.submit(_in_group, store, i, *task) for i, r in enumerate(self.ranks)]
            errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise AssertionError("\n".join(str(error.__cause__ or error) for error in errors))
        return [future.result() for future in futures]


def _start():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)


def _in_group(store, rank, task, *arguments):
    timeout = datetime.timedelta(seconds=120)
    join = functools.partial(
        distributed.init_process_group, init_method=store, rank=rank, world_size=2, timeout=timeout
    )
    try:
        return task(join, *arguments)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _call(join, function, arguments):
    join("gloo")
    torch.manual_seed(0)
    result = function(init_device_mesh("cpu", (2,)), *arguments)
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
