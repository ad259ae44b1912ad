"""One attention call for all the windows and images of a vision or audio tower.

Such a layer passes its offsets only `if is_flash_attention_requested(...)`, and otherwise loops
over the windows. That question also gates masks, caches and fallbacks all over transformers, so its
answer cannot change everywhere. Instead the layer's class gains a twin of its `forward`, the same
code but for that one name, which only models on warpmax run.
"""

import functools
import inspect
import sys
from types import CellType, FunctionType
from typing import Any

from torch import nn

from ._layer_source import FLASH_QUESTION, OFFSET_KEYWORDS, gives_offsets_to_flash

_YES = "_warpmax_takes_offsets"  # a global of the model's file, where `torch.compile` finds it
_seen_files: set[str] = set()


def pack_windows(model_class: type) -> None:
    """Of all layers in the files that `model_class` comes from, as it has not built its own yet."""
    for name in {base.__module__ for base in model_class.__mro__} - _seen_files:
        _seen_files.add(name)
        file = vars(sys.modules[name]) if name in sys.modules else {}
        if FLASH_QUESTION not in file:
            continue
        for member in list(file.values()):
            if inspect.isclass(member) and member.__module__ == name:
                forward = vars(member).get("forward")
                if issubclass(member, nn.Module) and gives_offsets_to_flash(forward):
                    member.forward = _with_twin(forward)


def _with_twin(forward: Any) -> Any:
    twin = _answered_yes(forward)

    @functools.wraps(forward)
    def choose(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # Attention maps keep eager's form, which is by window and differs among models.
        if self.config._attn_implementation != "warpmax" or keywords.get("output_attentions"):
            return forward(self, *arguments, **keywords)
        # Any offsets that the layer inherits are the text's, and would clash with its own.
        keywords = {name: value for name, value in keywords.items() if name not in OFFSET_KEYWORDS}
        return twin(self, *arguments, offsets_of_each_row=True, **keywords)

    return choose


def _answered_yes(forward: FunctionType) -> FunctionType:
    """It shares the file's globals, so it sees what others patch there."""
    code, cells = forward.__code__, forward.__closure__
    inner = getattr(forward, "__wrapped__", None)
    if not inspect.isfunction(inner):
        forward.__globals__[_YES] = _yes
        names = tuple(_YES if name == FLASH_QUESTION else name for name in code.co_names)
        code = code.replace(co_names=names)
    elif cells is not None:  # a decorator, which is to call the twin of what it holds
        own = CellType(_answered_yes(inner))
        cells = tuple(own if _holds(cell, inner) else cell for cell in cells)
    twin = FunctionType(code, forward.__globals__, argdefs=forward.__defaults__, closure=cells)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value  # an empty one raises if read


def _yes(_: Any) -> bool:
    return True
