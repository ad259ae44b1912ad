"""Checks on Python values. Shapes, dtypes, devices and ranges are checked by the ops."""

import numbers
from typing import Any, Literal

import torch
from torch import Tensor

Window = tuple[int | None, int | None]
Align = Literal["bottom_right", "top_left"]

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} got {type(value).__name__}; it takes a torch.Tensor")


def check_optional_tensors(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check_tensor(value, name)


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing DTensor, which is slow to load."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def check_operands(first: Tensor, **values: Any) -> None:
    """Each is None or a tensor, and a DTensor only if `first` is one."""
    for name, value in values.items():
        if value is not None and type(value) is not Tensor:
            check_tensor(value, name)
            if is_dtensor(value) and not is_dtensor(first):
                raise TypeError(
                    f"{name} got a DTensor; it takes one only if the first argument is one. "
                    f"Pass {name}.to_local() or {name}.full_tensor()"
                )


def check_flag(value: bool, name: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} got {type(value).__name__}; it takes True or False")


def integer(value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} got {type(value).__name__}; it takes an int")
    return value


def number(value: float, name: str) -> float:
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymInt):
        raise TypeError(f"{name} got {type(value).__name__}; it takes a Python number")
    return float(value)


def band(causal: bool, window: Window | None, align: Align) -> tuple[int | None, int | None, bool]:
    """The ops' `left`, `right` and `top_left`. Causal is a right bound of 0."""
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align got {align!r}; it takes 'bottom_right' or 'top_left'")
    check_flag(causal, "causal")
    left = right = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window got {window!r}; it takes a pair (left, right)")
        left, right = _window_bound(window[0]), _window_bound(window[1])
    return left, 0 if causal else right, align == "top_left"


def _window_bound(bound: int | None) -> int | None:
    if bound is None:
        return None
    if isinstance(bound, bool) or not isinstance(bound, numbers.Integral | torch.SymInt):
        raise TypeError(f"window got the bound {bound!r}; each bound is None or an int")
    if bound < 0:
        raise ValueError(f"window got the bound {bound}; each bound is None or at least 0")
    return bound


def score_options(
    like: Tensor,
    scale: float,
    hide: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    window: Window | None,
    align: Align,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sink: Tensor | None,
    dropout_p: float,
) -> tuple[Any, ...]:
    """The ops' `Options`, as a plain tuple, which is cheaper."""
    scale = number(scale, "scale")
    dropout_p = number(dropout_p, "dropout_p")
    bounds = band(causal, window, align)
    if softcap is not None:
        softcap = number(softcap, "softcap")
    if hide is not None or bias is not None or alibi_slopes is not None or sink is not None:
        check_operands(like, hide=hide, bias=bias, alibi_slopes=alibi_slopes, sink=sink)
        if alibi_slopes is not None and alibi_slopes.requires_grad:
            raise ValueError(
                "alibi_slopes requires a gradient, and has none; detach it, or learn a bias="
            )
    # Drawn here, on the device, so that the op is pure and each CUDA graph replay draws anew.
    seed = torch.randint(2**63 - 1, (), device=like.device) if 0 < dropout_p <= 1 else None
    return hide, bias, alibi_slopes, sink, seed, scale, softcap, dropout_p, *bounds


def attention_inputs(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Checked to be tensors, and cast as autocast does for PyTorch's attention."""
    if not (type(q) is type(k) is type(v) is Tensor):
        check_tensor(q, "q")
        check_tensor(k, "k")
        check_tensor(v, "v")
        check_operands(q, k=k, v=v)
    device = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return q, k, v, bias
    dtype = torch.get_autocast_dtype(device)
    halves = (torch.float16, torch.bfloat16)
    q, k, v = (t.to(dtype) if t.dtype in (*halves, torch.float32) else t for t in (q, k, v))
    if isinstance(bias, Tensor) and bias.dtype in halves and bias.dtype != q.dtype:
        bias = bias.float()  # which any type takes, and which loses nothing
    return q, k, v, bias


def dimension(dim: int, x: Tensor) -> int:
    """`dim` counted from the end, as a negative number."""
    integer(dim, "dim")
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim got {dim}; for shape {list(x.shape)} it takes {-rank} to {rank - 1}")
    return int(dim) % rank - rank


def check_broadcasts(tensor: Tensor, name: str, x: Tensor) -> None:
    pairs = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    if tensor.dim() > x.dim() or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} got shape {list(tensor.shape)}; "
            f"it must broadcast to the scores' shape {list(x.shape)}"
        )
