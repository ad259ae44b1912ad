"""The public softmax functions."""

import torch
from torch import Tensor

from . import _arguments
from ._arguments import Align, Window
from ._ops.op import Op
from ._ops.options import Arguments, read_options
from ._ops.softmax import BACKWARD_INTO, IN_PLACE, LOG_SOFTMAX, SOFTMAX, gradient_from_y


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
    hide: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax with its scaling, masking and dropout in one pass over memory.

    The last three dimensions of `x` are heads, queries and keys. Hidden positions get exactly 0
    and no gradient, and a row with nothing visible is all zeros. The options apply in this order.

    Args:
        x: Scores in float16, bfloat16, float32 or float64.
        dim: Any but the last takes only `dtype`, `scale`, `hide` and `bias`.
        dtype: The result's type.
        scale: Multiplies `x`.
        softcap: Bounds the scores to `softcap * tanh(score / softcap)`.
        bias: Added to the scores; in `x`'s type or float32, broadcast, differentiable.
        alibi_slopes: `[H]` or `[B, H]`; times the distance from the diagonal, it is subtracted.
        hide: Bool or uint8, broadcast; True = hidden.
        causal: Hides the keys after the diagonal.
        window: `(left, right)` keys shown on each side of the diagonal; None = all.
        align: Which corner the diagonal passes through when queries and keys differ in number.
        sink: `[H]`, one more logit per head in the denominator; differentiable.
        dropout_p: The share of results to drop, following `torch.manual_seed`.

    Example:
        >>> warpmax.softmax(torch.zeros(2, 2), scale=0.125, causal=True)
        tensor([[1.0000, 0.0000],
                [0.5000, 0.5000]])
    """
    given = {
        "scale": scale,
        "hide": hide,
        "bias": bias,
        "causal": causal,
        "window": window,
        "align": align,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sink": sink,
        "dropout_p": dropout_p,
    }
    return _along(SOFTMAX, x, dim, dtype, given)


def log_softmax(
    x: Tensor,
    dim: int = -1,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
    hide: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The logarithm of `softmax` with the same arguments, which any `dim` takes.

    Hidden positions get -inf and no gradient.

    Example:
        >>> warpmax.log_softmax(torch.zeros(3), hide=torch.tensor([False, True, False]))
        tensor([-0.6931,    -inf, -0.6931])
    """
    given = {"scale": scale, "hide": hide, "bias": bias, "softcap": softcap}
    return _along(LOG_SOFTMAX, x, dim, dtype, given)


def _along(op: Op, x: Tensor, dim: int, dtype: torch.dtype | None, given: Arguments) -> Tensor:
    _arguments.check_tensor(x, "x")
    kernel_dtype = dtype
    if dtype is not None and dtype != x.dtype:
        _arguments.check_optional_tensors(bias=given["bias"])
        x, given["bias"], kernel_dtype = _for_result_type(x, given["bias"], dtype)
    options = read_options(x, given, {"dtype": kernel_dtype})
    if dim == -1 or (dim := _arguments.dimension(dim, x)) == -1:
        options["x"] = x
        y = op(options)["y"]
    else:
        if op is SOFTMAX:
            _check_for_other_dim(options, given["causal"])
        for name in ("hide", "bias"):
            if name in options:
                options[name] = _with_dim_last(options[name], name, x, dim)
        options["x"] = x.movedim(dim, -1)
        if x.is_cuda and not _arguments.is_dtensor(x):
            options["keys_at"] = dim  # its kernels read and write that layout as it is
        y = op(options)["y"].movedim(-1, dim).contiguous()
    return y if dtype is None else y.to(dtype)


def _with_dim_last(tensor: Tensor, name: str, x: Tensor, dim: int) -> Tensor:
    _arguments.check_broadcasts(tensor, name, x.shape)
    return tensor[(None,) * (x.dim() - tensor.dim())].movedim(dim, -1)


def _check_for_other_dim(options: Arguments, causal: bool) -> None:
    for name, value in options.items():
        if name in ("dtype", "scale", "hide", "bias", "top_left"):
            continue
        if name == "dropout_p" and value == 0:
            continue
        if name in ("left", "right"):
            name = "causal" if causal else "window"
        raise ValueError(
            f"{name} needs dim to be the last; another takes only scale, hide and bias"
        )


def _for_result_type(
    x: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """Inputs and a type for the kernels, such that only the last cast to `dtype` rounds."""
    if dtype not in _arguments.FLOAT_TYPES:
        raise TypeError(
            f"dtype got {dtype}; it takes torch.float16, torch.bfloat16, torch.float32 or "
            "torch.float64"
        )
    if dtype == torch.float64 and x.dtype in _arguments.FLOAT_TYPES:
        widens = bias is not None and bias.dtype == x.dtype
        return x.double(), bias.double() if bias is not None and widens else bias, dtype
    return x, bias, torch.float64 if x.dtype == torch.float64 else torch.float32


def softmax_(
    x: Tensor,
    *,
    scale: float = 1.0,
    hide: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
) -> Tensor:
    """`softmax` over the last dimension, written into `x`, which it returns. It has no gradient.

    Example:
        >>> warpmax.softmax_(torch.zeros(3), hide=torch.tensor([False, True, False]))
        tensor([0.5000, 0.0000, 0.5000])
    """
    _arguments.check_tensor(x, "x")
    _arguments.check_optional_tensors(hide=hide, bias=bias)
    _arguments.check_has_no_derivative("softmax_", "softmax", x=x, hide=hide, bias=bias)
    band = {"causal": causal, "window": window, "align": align}
    IN_PLACE(read_options(x, {"scale": scale, "hide": hide, "bias": bias, **band}, {"x": x}))
    return x


def softmax_backward(
    grad: Tensor, y: Tensor, *, scale: float = 1.0, out: Tensor | None = None
) -> Tensor:
    """The gradient of `x`, given `y = softmax(x, scale=scale, ...)` and the gradient of `y`.

    It is 0 wherever `y` is, so it needs no mask. `out=grad` works in place.

    Example:
        >>> warpmax.softmax_backward(torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5]))
        tensor([ 0.2500, -0.2500])
    """
    _arguments.check_tensor(grad, "grad")
    _arguments.check_tensor(y, "y")
    scale = _arguments.number(scale, "scale")
    if out is None:
        return gradient_from_y(grad, y, scale=scale)
    _arguments.check_tensor(out, "out")
    _arguments.check_has_no_derivative(
        "softmax_backward with out=", "it without out=", grad=grad, y=y, out=out
    )
    BACKWARD_INTO({"grad": grad, "y": y, "scale": scale, "out": out})
    return out


def scaled_softmax(x: Tensor, scale: float) -> Tensor:
    """Megatron's name for `softmax(x, scale=scale)`.

    Example:
        >>> warpmax.scaled_softmax(torch.zeros(2), 0.125)
        tensor([0.5000, 0.5000])
    """
    return softmax(x, scale=scale)


def scaled_masked_softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Megatron's name for `softmax(x, hide=mask, scale=scale)`: True = hidden.

    Example:
        >>> warpmax.scaled_masked_softmax(torch.zeros(2), torch.tensor([True, False]), 0.125)
        tensor([0., 1.])
    """
    return softmax(x, scale=scale, hide=mask)


def scaled_upper_triang_masked_softmax(x: Tensor, scale: float) -> Tensor:
    """Megatron's name for `softmax(x, causal=True, scale=scale)`.

    Example:
        >>> warpmax.scaled_upper_triang_masked_softmax(torch.zeros(2, 2), 0.125)
        tensor([[1.0000, 0.0000],
                [0.5000, 0.5000]])
    """
    return softmax(x, scale=scale, causal=True)
