"""Puts warpmax in the place of Apex's softmax modules and Megatron's softmax classes."""

import importlib.util
import inspect
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from . import _fused_softmax
from ._import_hook import AfterImport

_APEX_MODULES = (
    "scaled_softmax_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
    "generic_scaled_masked_softmax_cuda",
)
_MEGATRON_MODULES = (
    "megatron.core.fusions.fused_softmax",
    "megatron.legacy.model.fused_softmax",
    "megatron.model.fused_softmax",
)
_LAYER = "FusedScaleMaskSoftmax"
_CLASSES = (_LAYER, "ScaledSoftmax", "ScaledMaskedSoftmax", "ScaledUpperTriangMaskedSoftmax")


@dataclass(frozen=True)
class PatchReport:
    """What one call of `patch()` did. `str()` gives it as text.

    Example:
        >>> print(PatchReport(("megatron.model.ScaledSoftmax",), on_import=(), out_of_reach=()))
        warpmax replaced:
          megatron.model.ScaledSoftmax
    """

    replaced: tuple[str, ...]
    on_import: tuple[str, ...]
    out_of_reach: tuple[str, ...]

    def __str__(self) -> str:
        sections = {
            "replaced": self.replaced or ("nothing that was not already replaced",),
            "will replace the softmax classes, if it is imported, of": self.on_import,
            "cannot reach": self.out_of_reach,
        }
        return "\n".join(
            f"warpmax {title}:" + "".join(f"\n  {entry}" for entry in entries)
            for title, entries in sections.items()
            if entries
        )


def patch(*, verbose: bool = True) -> PatchReport:
    """Makes Megatron use `warpmax.megatron`'s classes, and Apex's module names mean ours.

    Call it before the model is built; before or after Megatron is imported, and any number of
    times. With `verbose`, rank 0 prints the report.

    Example:
        >>> report = warpmax.megatron.patch(verbose=False)
        >>> "megatron.core.fusions.fused_softmax" in report.on_import
        True
    """
    replaced = [entry for name in _APEX_MODULES for entry in _replace_apex_module(name)]
    out_of_reach = [
        "Transformer Engine layers, which have their own softmax: use the local layer spec",
        "models already built, which keep Megatron's class and its limits: patch() first",
    ]
    _HOOK.install()
    for module in filter(None, map(sys.modules.get, _MEGATRON_MODULES)):
        replaced += _replace_classes(module)
        if getattr(module, _LAYER, None) is not _fused_softmax.FusedScaleMaskSoftmax:
            out_of_reach.append(f"{module.__name__}.{_LAYER}, whose constructor is not Megatron's")
    on_import = [name for name in _MEGATRON_MODULES if name not in sys.modules]

    report = PatchReport(tuple(replaced), tuple(on_import), tuple(out_of_reach))
    if verbose and os.environ.get("RANK", "0") == "0":
        print(report)
    return report


def _replace_apex_module(name: str) -> list[str]:
    # By path, because importing the name would find Apex's compiled module first.
    ours = Path(__file__).parents[2] / f"{name}.py"
    current = sys.modules.get(name)
    if getattr(current, "__file__", None) == str(ours):
        return []
    installed = None if current else importlib.util.find_spec(name)
    origin = getattr(current, "__file__", None) or getattr(installed, "origin", None)

    spec = importlib.util.spec_from_file_location(name, ours)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    if current is not None:
        _rebind(name, current, module)
    return [] if origin in (None, str(ours)) else [f"{name}, which was {origin}"]


def _replace_classes(module: ModuleType) -> list[str]:
    replaced = []
    for name in _CLASSES:
        theirs, ours = getattr(module, name, None), getattr(_fused_softmax, name)
        if theirs is None or theirs is ours:
            continue
        if name == _LAYER:
            if "attn_mask_type" not in inspect.signature(theirs).parameters:
                continue  # GPT-NeoX's
            _keep_constructible(theirs)
        replaced += _rebind(name, theirs, ours)
    return replaced


def _keep_constructible(layer: Any) -> None:
    """Its `super(FusedScaleMaskSoftmax, self)` must still mean itself, for earlier subclasses."""
    init = layer.__init__
    names = {**init.__globals__, _LAYER: layer}
    layer.__init__ = FunctionType(init.__code__, names, None, init.__defaults__, init.__closure__)


def _rebind(name: str, old: object, new: object) -> list[str]:
    """Follows every `import name` and `from ... import name` that has already run."""
    rebound = []
    for module_name, module in list(sys.modules.items()):
        # Read from the dictionary, because a lazy module would import something on any access.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new
                rebound.append(f"{module_name}.{name}")
    return rebound


_HOOK = AfterImport(_MEGATRON_MODULES, _replace_classes)
