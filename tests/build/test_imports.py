"""The package's modules depend on each other one way only."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import warpmax

ROOT = Path(warpmax.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Those inside functions count too."""
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = {f"{source}.{alias.name}" for alias in node.names} - {"warpmax._C"}
            found |= {name if name in MODULES else source for name in names}
    return (found & MODULES.keys()) - {module}


def test_there_is_no_import_cycle():
    graph = {module: imports_of(module) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("warpmax._ops.op") < order.index("warpmax._attention")


def test_only_adapters_import_adapters():
    adapters = ("warpmax.megatron", "warpmax.transformers", "warpmax.flash_attn")
    for module in MODULES.keys() - {"warpmax"}:
        if not module.startswith(adapters):
            assert not [name for name in imports_of(module) if name.startswith(adapters)], module
