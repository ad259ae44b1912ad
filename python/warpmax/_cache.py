"""Attention over a key-value cache."""

from typing import Any

from torch import Tensor

from . import _arguments
from ._arguments import Window
from ._attention import default_scale
from ._ops.cache import APPENDING, CACHED
from ._ops.op import Results
from ._ops.options import Arguments, read_options


def attention_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Any:
    """`attention` over each sequence's cached keys, after it has appended new ones in place.

    The diagonal is each sequence's bottom right. A sequence that outgrows its slots, or needs a
    page out of range, writes nothing and gets NaN. There is no derivative.

    Args:
        q: `[B, Sq, H, D]`, or with `cu_seqlens_q` `[total_q, H, D]`.
        k_cache: `[B, slots, Hk, D]`, or with a page table `[pages, page_size, Hk, D]`, where
            `page_size` is a multiple of 16 and `D` at most 256. Unused slots may hold anything.
        v_cache: The same with `Dv`.
        lengths: `[B]`, int32 or int64: the keys already in the cache. It is not changed.
        page_table: `[B, most pages]`, int32. Unused entries may hold anything.
        k: One new key for each query. Without it, `lengths` counts the queries' own keys too.
        v: Their values.
        cu_seqlens_q: `[B + 1]`: where each sequence's queries start, and the last ones end.
        max_seqlen_q: Sequences are cut to this many queries. A tight bound is faster than None.
        batch_invariant: Gives each row the bits that `attention` gives it with this argument.

    Returns:
        `out`, shaped as q with `Dv` features, or `(out, lse)` with `lse` as in `attention` or
        `attention_varlen`.

    Example:
        >>> k_cache, v_cache = torch.zeros(1, 8, 1, 4), torch.full((1, 8, 1, 1), 2.0)
        >>> q = k = torch.zeros(1, 1, 1, 4)
        >>> v = torch.full((1, 1, 1, 1), 4.0)
        >>> warpmax.attention_cached(q, k_cache, v_cache, torch.tensor([1]), k=k, v=v).flatten()
        tensor([3.])
        >>> v_cache[0, :3].flatten()
        tensor([2., 4., 2.])
    """
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    for name, tensor in tensors.items():
        _arguments.check_tensor(tensor, name)
    optional = {"page_table": page_table, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    _arguments.check_optional_tensors(**optional, alibi_slopes=alibi_slopes, sink=sink)
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    _arguments.check_has_no_derivative(
        "attention_cached", "attention", **tensors, alibi_slopes=alibi_slopes, sink=sink
    )
    if k is not None and k.dim() == q.dim() == 4 and k.shape[1] != q.shape[1]:
        raise ValueError(
            f"k got shape {list(k.shape)}; it takes a key for each query of q, "
            f"whose shape is {list(q.shape)}"
        )

    arguments: Arguments = {"batch_invariant": _arguments.flag(batch_invariant, "batch_invariant")}
    if max_seqlen_q is not None:
        if cu_seqlens_q is None:
            raise ValueError("max_seqlen_q got a value; without cu_seqlens_q it takes None")
        arguments["max_seqlen_q"] = _arguments.integer(max_seqlen_q, "max_seqlen_q")
    elif cu_seqlens_q is not None and q.dim() > 0:
        arguments["max_seqlen_q"] = _arguments.integer(q.shape[0], "q")
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sink": sink,
    }
    wants_lse = _arguments.flag(return_lse, "return_lse")
    for name in ("q", "k", "v"):
        if name in tensors:
            tensors[name] = _arguments.autocast(tensors[name])
    results = attend_cached(arguments | tensors, options)
    return (results["out"], results["lse"]) if wants_lse else results["out"]


def attend_cached(arguments: Arguments, options: Arguments) -> Results:
    """The op that appends if there are new keys, or else the one that only reads."""
    appends = arguments.get("k") is not None
    if appends != (arguments.get("v") is not None):
        raise ValueError(f"{'v' if appends else 'k'} got None; k and v are appended together")
    q = arguments["q"]
    if options["scale"] is None:
        options = options | {"scale": default_scale(q)}
    return (APPENDING if appends else CACHED)(read_options(q, options, arguments))
