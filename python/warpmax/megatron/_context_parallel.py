"""Megatron's context parallelism, in the terms of `warpmax.distributed`."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from .._ops.op import Results
from .._ops.options import Arguments
from ..distributed import _attention

_EXCHANGES: dict[str, _attention.Exchange] = {
    "p2p": "ring",
    "all_gather": "all_gather",
    "allgather": "all_gather",
    "a2a": "all_to_all",
}


def exchange_of(cp_comm_type: str | None) -> _attention.Exchange:
    if (cp_comm_type or "p2p") not in _EXCHANGES:
        raise ValueError(
            f"cp_comm_type got {cp_comm_type!r}; it takes 'p2p', 'all_gather' or 'a2a'"
        )
    return _EXCHANGES[cp_comm_type or "p2p"]


def configured_group(config: Any, pg_collection: Any) -> ProcessGroup | None:
    from megatron.core import parallel_state

    if config.context_parallel_size == 1:
        return None
    if pg_collection is None:
        group = parallel_state.get_context_parallel_group(check_initialized=False)
    else:
        group = getattr(pg_collection, "cp", None)
    if group is None or group.size() != config.context_parallel_size:
        raise ValueError(
            f"context_parallel_size got {config.context_parallel_size}, and there is no "
            "context-parallel group of that size in pg_collection, or else in parallel_state"
        )
    return group


def group_of_call(configured: ProcessGroup | None, packed_seq_params: Any) -> ProcessGroup | None:
    """Dynamic context parallelism gives each micro-batch a group. None: the call is not split."""
    size = getattr(packed_seq_params, "local_cp_size", None)
    if size is None:
        return configured
    group = getattr(packed_seq_params, "cp_group", None)
    if size > 1 and (group is None or group.size() != size):
        raise ValueError(f"packed_seq_params.local_cp_size got {size}; it takes cp_group's size")
    return group if size > 1 else None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Arguments,
    ragged: Arguments,
    deterministic: bool,
    group: ProcessGroup,
    config: Any,
    cp_comm_type: str | None,
) -> Results:
    layout: Any = getattr(config, "attention_cp_layout", "zigzag")
    exchange = exchange_of(cp_comm_type)
    return _attention.attend(q, k, v, group, layout, exchange, options, ragged, deterministic)
