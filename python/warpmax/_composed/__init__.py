"""`log_softmax` and the losses, composed of PyTorch's ops and our softmax.

A GPU has no kernels of its own for them and runs these, as do their higher derivatives everywhere.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._ops import python_op
from .._ops.op import Op, Results
from .._ops.options import Arguments
from .._ops.softmax import LOG_BACKWARD, LOG_SOFTMAX
from .._ops.token_sums import BACKWARD, BACKWARD_IN_PLACE, SUMS
from . import log_softmax, token_sums

_Kernel = Callable[[Arguments], Results]
_KERNELS: dict[Op, _Kernel] = {
    LOG_SOFTMAX: log_softmax.forward,
    LOG_BACKWARD: log_softmax.backward,
    SUMS: token_sums.forward,
    BACKWARD: token_sums.backward,
    BACKWARD_IN_PLACE: token_sums.backward_in_place,
}


def _checked(op: Op, kernel: _Kernel) -> _Kernel:
    def run(arguments: Arguments) -> Results:
        op.check(arguments)
        devices = [(name, t.device) for name, t in arguments.items() if isinstance(t, Tensor)]
        for name, device in devices:
            if device != devices[0][1]:
                raise ValueError(
                    f"{name} is on {device}; it must be on {devices[0][1]} with the scores"
                )
        with torch.no_grad():  # the op has its own derivative
            return kernel(arguments)

    return run


def register(library: torch.library.Library, device: str) -> None:
    for op, kernel in _KERNELS.items():
        library.impl(op.overload, python_op.kernel_of(op, _checked(op, kernel)), device)


_library = torch.library.Library("warpmax", "IMPL")
register(_library, "CUDA")
