"""PyTorch's context parallelism, under which a rank holds only some of each sequence."""

import sys

import torch
from torch import Tensor

from ._arguments import is_dtensor

_FLASH_OP = torch.ops.aten._scaled_dot_product_flash_attention.default


def refuse_context_parallelism(query: Tensor) -> None:
    """PyTorch reaches the other ranks' keys only from its own function.

    `context_parallel` replaces that function for a while. Its form for modules instead hands them
    DTensors, whose tokens it has reordered. Both give DTensor handlers for PyTorch's attention.
    """
    own = torch.nn.functional.scaled_dot_product_attention
    if own is torch._C._nn.scaled_dot_product_attention and not is_dtensor(query):
        return
    dtensor = sys.modules.get("torch.distributed.tensor")
    if dtensor is not None and _FLASH_OP in dtensor.DTensor._op_dispatcher._custom_op_handlers:
        raise NotImplementedError(
            "warpmax was called inside PyTorch's context_parallel, where it would attend only to "
            "this rank's keys; call torch.nn.functional.scaled_dot_product_attention there"
        )
