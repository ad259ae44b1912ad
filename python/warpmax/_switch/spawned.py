"""Turns the switch on in the processes that `multiprocessing` spawns."""

import functools
import multiprocessing
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from . import Switch, enable


class _CalledWhenUnpickled(functools.partial[Switch]):
    def __reduce__(self) -> tuple[Callable[[], Switch], tuple[()]]:
        return functools.partial(self.func, **self.keywords), ()


def enable_here_and_in_spawned(**options: bool) -> Switch:
    """A spawned process imports the script again, which may import flash-attn. It unpickles its
    preparation data before that."""
    usual_data = spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return usual_data(name) | {
            "warpmax": _CalledWhenUnpickled(enable_here_and_in_spawned, **options)
        }

    spawn.get_preparation_data = preparation_data
    multiprocessing.set_forkserver_preload([])  # or the server imports the script, with no switch
    return enable(**options)
