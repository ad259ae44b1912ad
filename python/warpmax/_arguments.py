"""Checks on Python values. Shapes, dtypes, devices and ranges are checked by the ops."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

Window = tuple[int | None, int | None]
Align = Literal["bottom_right", "top_left"]

_HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*_HALF_TYPES, torch.float32, torch.float64)


def working_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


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


def is_compiled() -> bool:
    """Under `torch.compile`, and not export. Dynamo answers `is_exporting()` with True in both."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag


def check_operand(value: Any, name: str, first: Tensor) -> None:
    """It is a tensor, and a DTensor only if `first` is one."""
    check_tensor(value, name)
    if is_dtensor(value) and not is_dtensor(first):
        raise TypeError(
            f"{name} got a DTensor; it takes one only if the first argument is one. "
            f"Pass {name}.to_local() or {name}.full_tensor()"
        )


def check_has_no_derivative(caller: str, alternative: str, **tensors: Tensor | None) -> None:
    """For a function that has no derivative, and takes no DTensors."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if is_dtensor(tensor):
            raise TypeError(f"{name} got a DTensor, and {caller} takes none; call {alternative}")
        needs_gradient = torch.is_grad_enabled() and tensor.requires_grad
        if needs_gradient or forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                f"{name} requires a gradient, and {caller} has none; call {alternative}, "
                "or run under torch.no_grad()"
            )


def _is_numpy_scalar(value: Any, kinds: str) -> bool:
    """Dynamo shows one as an array with no dimensions, and does not tell its kind."""
    if type(value).__module__ != "numpy" or value.ndim != 0:
        return False
    return torch.compiler.is_dynamo_compiling() or value.dtype.kind in kinds


def flag(value: bool, name: str) -> bool:
    if value is True or value is False:
        return value
    is_traced = isinstance(value, Tensor) and torch.jit.is_tracing()
    if not (isinstance(value, bool | torch.SymBool) or is_traced or _is_numpy_scalar(value, "b")):
        raise TypeError(f"{name} got {type(value).__name__}; it takes True or False")
    return True if value else False  # noqa: SIM210, since Dynamo keeps bool() symbolic


def integer(value: int, name: str) -> int:
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        return int(value)  # there a size is a tensor
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} got {type(value).__name__}; it takes an int")
    if isinstance(value, torch.SymInt) or torch.compiler.is_dynamo_compiling():
        return value if isinstance(value, int | torch.SymInt) else int(value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} got {value}; it takes an int that fits in 64 bits")
    return int(value)


def number(value: float, name: str) -> float:
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        return float(value)
    is_number = isinstance(value, numbers.Real | torch.SymInt) or _is_numpy_scalar(value, "fiu")
    if isinstance(value, bool) or not is_number:
        raise TypeError(f"{name} got {type(value).__name__}; it takes a Python number")
    return float(value)


def unwrapped(value: Any) -> Any:
    """For the drop-ins, whose originals take a tensor of one element, or a bool, as a number."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return int(value) if isinstance(value, bool) else value


def _autocast_device(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu"


def autocast(tensor: Tensor) -> Tensor:
    """As autocast casts an operand of a matrix product."""
    device = _autocast_device(tensor)
    if torch.is_autocast_enabled(device) and tensor.dtype in (*_HALF_TYPES, torch.float32):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def attention_inputs(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Checked to be tensors, and cast as autocast does for PyTorch's attention."""
    if not (type(q) is type(k) is type(v) is Tensor):
        check_tensor(q, "q")
        check_operand(k, "k", q)
        check_operand(v, "v", q)
    if not torch._C._is_any_autocast_enabled():  # quicker than asking for one device
        return q, k, v, bias
    if not torch.is_autocast_enabled(_autocast_device(q)):
        return q, k, v, bias
    q, k, v = autocast(q), autocast(k), autocast(v)
    if isinstance(bias, Tensor) and bias.dtype in _HALF_TYPES and bias.dtype != q.dtype:
        bias = bias.float()  # which any type takes, and which loses nothing
    return q, k, v, bias


def dimension(dim: int, x: Tensor) -> int:
    """`dim` counted from the end, as a negative number."""
    integer(dim, "dim")
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim got {dim}; for shape {list(x.shape)} it takes {-rank} to {rank - 1}")
    return int(dim) % rank - rank


def check_broadcasts(tensor: Tensor, name: str, scores: Sequence[int]) -> None:
    """For a tensor that is rearranged before the op, which would report another shape."""
    pairs = zip(reversed(tensor.shape), reversed(scores), strict=False)
    if tensor.dim() > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} got shape {list(tensor.shape)}; "
            f"it must broadcast to the scores' shape {list(scores)}"
        )
