"""PyTorch's context parallelism, under which a rank holds only some of each sequence."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from ._arguments import is_dtensor
from ._ops.options import Arguments
from .distributed._attention import attend

_FLASH_OP = torch.ops.aten._scaled_dot_product_flash_attention.default
_TOKENS = 2  # the dimension that PyTorch splits


def in_context_parallel(query: Tensor) -> bool:
    """PyTorch reaches the other ranks' keys only from its own function.

    `context_parallel` replaces that function for a while. Its form for modules instead hands them
    DTensors, whose tokens it has reordered. Both give DTensor handlers for PyTorch's attention.
    """
    own = torch.nn.functional.scaled_dot_product_attention
    if own is torch._C._nn.scaled_dot_product_attention and not is_dtensor(query):
        return False
    dtensor = sys.modules.get("torch.distributed.tensor")
    return dtensor is not None and _FLASH_OP in dtensor.DTensor._op_dispatcher._custom_op_handlers


def refuse_context_parallelism(query: Tensor) -> None:
    if in_context_parallel(query):
        raise NotImplementedError(
            "warpmax was called inside PyTorch's context_parallel, where it would attend only to "
            "this rank's keys; call warpmax.scaled_dot_product_attention there, or PyTorch's"
        )


def attend_across_ranks(query: Any, key: Any, value: Any, options: Arguments) -> Tensor:
    """From and to `[B, H, S / N, D]`, with the layout and the exchange that PyTorch is set to."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.experimental._attention import _cp_options

    as_dtensors = is_dtensor(query)
    mesh = query.device_mesh if as_dtensors else _mesh_of_replacement()
    tokens = [query, key, value]
    if as_dtensors:
        if not all(is_dtensor(t) and t.placements == (Shard(_TOKENS),) for t in tokens):
            raise ValueError(
                "under context parallelism, query, key and value take plain tensors or DTensors "
                f"that are all Shard({_TOKENS})"
            )
        tokens = [t.to_local() for t in tokens]
    q, k, v = (t.transpose(1, 2) for t in tokens)
    layout: Any = "zigzag" if _cp_options.enable_load_balance else "contiguous"
    exchange: Any = "all_gather" if _cp_options.rotate_method.name == "ALL_GATHER" else "ring"
    out = attend(q, k, v, mesh.get_group(), layout, exchange, options, {})["out"].transpose(1, 2)
    return DTensor.from_local(out, mesh, [Shard(_TOKENS)]) if as_dtensors else out


def _mesh_of_replacement() -> Any:
    """PyTorch keeps the mesh nowhere but in the function that it has put in place of its own."""
    replacement = torch.nn.functional.scaled_dot_product_attention
    names = inspect.getclosurevars(replacement).nonlocals if inspect.isfunction(replacement) else {}
    if "device_mesh" not in names:
        raise NotImplementedError(
            "inside context_parallel, other code has replaced PyTorch's attention, so warpmax "
            "cannot find the mesh; call warpmax.distributed.attention"
        )
    return names["device_mesh"]
