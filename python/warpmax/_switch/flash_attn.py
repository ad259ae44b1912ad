"""Lets `import flash_attn`, and the checks of its version, find `warpmax.flash_attn`."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

_NAME = "flash_attn"


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        version = sys.modules[_NAME].__version__
        files = {"METADATA": f"Name: {_NAME}\nVersion: {version}\n", "top_level.txt": _NAME}
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(sys.modules[_NAME].__path__[0]).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, *_: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        name = getattr(context, "name", None) or _NAME
        return [_Distribution()] if name.lower().replace("-", "_") == _NAME else []


def stand_in_for_flash_attn() -> None:
    if _NAME in sys.modules or importlib.util.find_spec(_NAME) is not None:
        return
    package = importlib.import_module(f"warpmax.{_NAME}")
    below = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    for name in (package.__name__, *(module.name for module in below)):
        sys.modules[name.removeprefix("warpmax.")] = importlib.import_module(name)
    sys.meta_path.append(_Finder())
