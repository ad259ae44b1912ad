"""The score options. Each is declared here once, and travels to the ops by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import _arguments
from .._axes import BATCH, HEADS, OWN, PER_SCORE, QUERIES, Layout
from .._seeds import draw_seed

Arguments = dict[str, Any]  # of an op, by name; None is the same as absent


class Option(NamedTuple):
    read: Callable[[Any, str], Any] | None = None  # checks a Python value; None: it is a tensor
    layout: Layout = Layout()


def _window_bound(bound: int, _: str) -> int:
    try:
        bound = _arguments.integer(bound, "window")
    except TypeError:
        raise TypeError(f"window got the bound {bound!r}; each bound is None or an int") from None
    if bound < 0:
        raise ValueError(f"window got the bound {bound}; each bound is None or at least 0")
    return bound


OPTIONS = {
    "scale": Option(_arguments.number),
    "softcap": Option(_arguments.number),
    "bias": Option(layout=PER_SCORE),
    "alibi_slopes": Option(layout=Layout((BATCH, HEADS), numbers_queries=True)),
    "hide": Option(layout=PER_SCORE),
    "left": Option(_window_bound, Layout(numbers_queries=True)),
    "right": Option(_window_bound, Layout(numbers_queries=True)),
    "sink": Option(layout=Layout((HEADS,))),
    "dropout_p": Option(_arguments.number),
    # Attention's alone.
    "ranges": Option(layout=Layout((BATCH, HEADS, QUERIES, OWN, OWN))),
    "hide_blocks": Option(layout=PER_SCORE),
}
LAYOUTS = {name: option.layout for name, option in OPTIONS.items()}
_NEVER_NONE = {"scale", "dropout_p", "causal", "align"}
_BAND = {"causal": False, "window": None, "align": "bottom_right"}  # with the defaults
# A value of just this type needs no check.
_READY_TYPES = {name: Tensor for name, option in OPTIONS.items() if option.read is None} | {
    name: float for name, option in OPTIONS.items() if option.read is _arguments.number
}


def read_options(first: Tensor, given: Arguments, arguments: Arguments) -> Arguments:
    """Adds a public function's options to an op's `arguments`, and returns those.

    It runs in every call, so it copies nothing, and leaves out the options that are None.
    """
    for name, value in given.items():
        if value is None and name not in _NEVER_NONE:
            continue
        if name in _BAND:
            if value is not _BAND[name]:
                _read_band(name, value, arguments)
        elif type(value) is _READY_TYPES.get(name):
            arguments[name] = value
        elif (read := OPTIONS[name].read) is not None:
            arguments[name] = read(value, name)
        else:
            _arguments.check_operand(value, name, first)
            arguments[name] = value

    if 0 < arguments.get("dropout_p", 0) <= 1:
        arguments["seed"] = draw_seed(first.device)
    return arguments


def _read_band(name: str, value: Any, arguments: Arguments) -> None:
    """The ops take `left`, `right` and `top_left`. Causal is a right bound of 0."""
    if name == "causal":
        if value is True or (value is not False and _arguments.flag(value, name)):
            arguments["right"] = 0
    elif name == "align":
        if value == "top_left":
            arguments["top_left"] = True
        elif value != "bottom_right":
            raise ValueError(f"align got {value!r}; it takes 'bottom_right' or 'top_left'")
    elif not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} got {value!r}; it takes a pair (left, right)")
    else:
        for side, bound in (("left", value[0]), ("right", value[1])):
            if bound is not None:
                arguments.setdefault(side, _window_bound(bound, side))
