"""The public function: it checks a call, and hands it to its exchange."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from .. import _arguments
from .._arguments import Window
from .._attention import packing, read_arguments, returned
from .._ops.attention import ATTENTION, forward
from .._ops.op import Results
from .._ops.options import Arguments
from ._layout import Layout
from ._op import DISTRIBUTED_ATTENTION
from ._whole_sequence import attend_by_heads, attend_to_gathered_keys

Exchange = Literal["ring", "all_gather", "all_to_all"]

_CHOICES = {"layout": get_args(Layout), "exchange": get_args(Exchange)}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | None,
    *,
    layout: Layout,
    exchange: Exchange = "ring",
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    seqused: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """`warpmax.attention` over the tokens of all `N` ranks, with the results for this rank's.

    Every rank makes the call, with equal shapes and options. Each gets its own share of the
    gradient of `sink`, to be summed over the group like that of any other weight.

    Args:
        q: `[B, S / N, H, D]`, or packed, `[T / N, H, D]`. `k` and `v` are split alike.
        group: The ranks that share the sequence. None is the default group.
        layout: With "contiguous", rank `r` holds chunk `r` of `N`; a packed batch is cut as a
            whole. With "zigzag" it holds chunks `r` and `2N - 1 - r` of `2N`, of each document.
        exchange: "ring" and "all_gather" move keys; "all_to_all" trades tokens for heads.
        cu_seqlens: `[B + 1]`: where each document starts among all `T` tokens, and the last ends.
        max_seqlen: Documents are cut to this many tokens. None cuts nothing.
        seqused: `[B]`; shortens the documents within their slots.

    Returns:
        `out`, or `(out, lse)`, for this rank's tokens.

    Example:
        >>> store = torch.distributed.HashStore()
        >>> torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        >>> q = k = torch.zeros(1, 2, 1, 4)
        >>> v = torch.tensor([2.0, 4.0]).view(1, 2, 1, 1)
        >>> warpmax.distributed.attention(q, k, v, None, layout="zigzag", causal=True).flatten()
        tensor([2., 3.])
        >>> torch.distributed.destroy_process_group()
    """
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sink": sink,
        "dropout_p": dropout_p,
    }
    _arguments.check_tensor(q, "q")
    group = _process_group(group)
    ragged: Arguments = {}
    if cu_seqlens is not None:
        _arguments.check_tensor(cu_seqlens, "cu_seqlens")
        _arguments.check_optional_tensors(seqused=seqused)
        longest = q.shape[0] * group.size() if max_seqlen is None else max_seqlen
        longest = _arguments.integer(longest, "max_seqlen")
        ragged = packing(q, cu_seqlens, cu_seqlens, longest, longest, seqused, seqused)
    elif max_seqlen is not None or seqused is not None:
        raise ValueError("max_seqlen and seqused describe a packed batch, and need cu_seqlens")
    results = attend(q, k, v, group, layout, exchange, options, ragged, deterministic, return_lse)
    return returned(results, return_lse)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup,
    layout: Layout,
    exchange: Exchange,
    options: Arguments,
    arguments: Arguments,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Results:
    """Adapters may add a `hide` or a `bias` over this rank's queries and all ranks' keys."""
    split = {"layout": layout, "exchange": exchange}
    for name, choice in split.items():
        if choice not in _CHOICES[name]:
            raise ValueError(f"{name} got {choice!r}; it takes one of {_CHOICES[name]}")
    if _arguments.is_dtensor(q):
        raise TypeError("q got a DTensor; it takes this rank's tokens, as q.to_local() gives them")
    arguments = read_arguments(q, k, v, options, arguments, deterministic, return_lse)
    if group.size() > 1:
        _check(arguments, layout, group.size())

    if group.size() == 1 or k.numel() == 0:
        return forward(arguments)
    if "hide" in arguments or "bias" in arguments:
        return attend_to_gathered_keys(arguments, group, layout)
    if exchange == "all_to_all":
        return attend_by_heads(arguments, group, layout)
    return DISTRIBUTED_ATTENTION.dispatch(arguments | split | {"group": group.group_name})


def _process_group(group: ProcessGroup | None) -> ProcessGroup:
    group = distributed.group.WORLD if group is None else group
    if group is None:
        raise ValueError("group got None, and there is no default group; call init_process_group")
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group got {type(group).__name__}; it takes a ProcessGroup that this rank is in, "
            "as a DeviceMesh's get_group() gives"
        )
    return group


def _check(arguments: Arguments, layout: Layout, ranks: int) -> None:
    """Before any transfer, so that no rank is left waiting for another that has raised."""
    q, k = arguments["q"], arguments["k"]
    if not torch.compiler.is_compiling():  # where the ops check their fake inputs
        ATTENTION.check(arguments | {"hide": None, "bias": None, "wants_maxima": None})
    for name in ("hide", "bias"):
        if name in arguments:
            scores = q.shape[0], q.shape[2], q.shape[1], ranks * k.shape[1]
            _arguments.check_broadcasts(arguments[name], name, scores)
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.device != q.device:
            raise ValueError(f"{name} got a tensor on {value.device}; it takes q's {q.device}")
    queries, keys = q.shape[-3], k.shape[-3]
    placed = ("left", "right", "alibi_slopes", "cu_seqlens_q")
    if queries != keys and any(name in arguments for name in placed):
        raise ValueError(
            f"k got {keys} tokens; with causal, window, alibi_slopes or cu_seqlens it takes q's "
            f"{queries}"
        )
    if layout == "zigzag" and (queries % 2 or keys % 2):
        raise ValueError(
            f"q and k got {queries} and {keys} tokens; layout='zigzag' takes even numbers"
        )
    offsets = arguments.get("cu_seqlens_q")
    # On a GPU, reading them would synchronise.
    if offsets is None or not offsets.is_cpu or torch.compiler.is_compiling():
        return
    if offsets[0] < 0 or (offsets.diff() < 0).any() or offsets[-1] > ranks * keys:
        raise ValueError(
            f"cu_seqlens got {offsets}; it takes rising offsets into all ranks' "
            f"{ranks * keys} tokens"
        )
    if layout == "zigzag" and (offsets % (2 * ranks)).any():
        raise ValueError(
            f"cu_seqlens got {offsets}; layout='zigzag' on {ranks} ranks takes multiples of "
            f"{2 * ranks}. Pad the documents, and pass their lengths as seqused"
        )
