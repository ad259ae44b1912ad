"""Runs a piece's merge beside the next piece's kernel, on multiprocessors that it leaves idle."""

import functools
from collections.abc import Callable

import torch


@functools.cache
def _stream_beside(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same one: PyTorch's few streams go round, and NCCL waits on some of them."""
    return torch.cuda.Stream(main.device, priority=-1)


class SideStream:
    """It has one job at a time. On the CPU a job just runs."""

    def __init__(self, device: torch.device) -> None:
        self._main = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._job: Callable[[], object] | None = None

    def start(self, job: Callable[[], object]) -> None:
        """`job` works in place, and holds all tensors that it uses.

        It is kept until `finish`, or the allocator could hand their memory to the main stream.
        `record_stream` would keep every piece's results while the host is ahead of the GPU.
        """
        if self._main is None:
            job()
            return
        self.finish()
        self._job = job
        side = _stream_beside(self._main)
        side.wait_stream(self._main)
        with torch.cuda.stream(side):
            job()

    def finish(self) -> None:
        """The main stream waits for the job, and the host does not."""
        if self._main is not None and self._job is not None:
            self._main.wait_stream(_stream_beside(self._main))
            self._job = None
