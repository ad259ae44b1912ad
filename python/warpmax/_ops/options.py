"""The score options. Each is declared here once, and travels to the ops by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _arguments
from .._arguments import Align, Window
from .._axes import BATCH, HEADS, PER_SCORE, Layout

Arguments = dict[str, Any]  # of an op, by name; None is the same as absent

_SEEDS = 2**63 - 1
_functorch_active = torch._C._are_functorch_transforms_active


class Option(NamedTuple):
    read: Callable[[Any, str], Any] | None = None  # checks a Python value; None: it is a tensor
    layout: Layout = Layout()
    takes_none: bool = True


def _window_bound(bound: int, _: str) -> int:
    try:
        bound = _arguments.integer(bound, "window")
    except TypeError:
        raise TypeError(f"window got the bound {bound!r}; each bound is None or an int") from None
    if bound < 0:
        raise ValueError(f"window got the bound {bound}; each bound is None or at least 0")
    return bound


OPTIONS = {
    "scale": Option(_arguments.number, takes_none=False),
    "softcap": Option(_arguments.number),
    "bias": Option(layout=PER_SCORE),
    "alibi_slopes": Option(layout=Layout((BATCH, HEADS), numbers_queries=True)),
    "hide": Option(layout=PER_SCORE),
    "left": Option(_window_bound, Layout(numbers_queries=True)),
    "right": Option(_window_bound, Layout(numbers_queries=True)),
    "sink": Option(layout=Layout((HEADS,))),
    "dropout_p": Option(_arguments.number, takes_none=False),
}
LAYOUTS = {name: option.layout for name, option in OPTIONS.items()}


def read_options(
    first: Tensor,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    **given: Any,
) -> Arguments:
    """From a public function's options to the ops', leaving out those that are None."""
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align got {align!r}; it takes 'bottom_right' or 'top_left'")
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window got {window!r}; it takes a pair (left, right)")
        given["left"], given["right"] = window

    options: Arguments = {"top_left": True} if align == "top_left" else {}
    for name, value in given.items():
        read, _, takes_none = OPTIONS[name]
        if value is None and takes_none:
            continue
        if read is not None:
            value = read(value, name)
        elif type(value) is not Tensor:
            _arguments.check_operand(value, name, first)
        options[name] = value

    if _arguments.flag(causal, "causal"):
        options["right"] = 0
    if "alibi_slopes" in options and options["alibi_slopes"].requires_grad:
        raise ValueError(
            "alibi_slopes requires a gradient, and has none; detach it, or learn a bias="
        )
    if 0 < options.get("dropout_p", 0) <= 1:
        options["seed"] = _seed(first.device)
    return options


def _seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that the op is pure and each CUDA graph replay draws anew."""
    # Dynamo answers is_exporting() with True even when it only compiles.
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
    if not is_compiled or _functorch_active():
        return torch.randint(_SEEDS, (), device=device)
    # To save memory, the compiler may run an op again in the backward pass. It restores the
    # generator for that only if the draw is checkpointed, and Inductor's own randint loses the mark.
    return checkpoint(_draw_past_inductor, device, use_reentrant=False)


def _draw_past_inductor(device: torch.device) -> Tensor:
    return torch.ops.aten.random.to(torch.empty((), dtype=torch.int64, device=device), _SEEDS)
