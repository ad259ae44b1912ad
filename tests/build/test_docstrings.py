"""Every public name has a docstring with an example, and the examples are right."""

import doctest
import importlib.util
import sys
from operator import attrgetter

import pytest
import torch

import warpmax
from warpmax.megatron import _patch

SURFACES = (
    "distributed",
    "flash_attn",
    "flash_attn.bert_padding",
    "flash_attn.layers.rotary",
    "flash_attn.losses.cross_entropy",
    "flash_attn.ops.triton.cross_entropy",
    "masks",
    "megatron",
    "raw",
)
EXPORTS = [(surface, name) for surface in SURFACES for name in attrgetter(surface)(warpmax).__all__]
DOCUMENTED = [
    *warpmax.__all__,
    *map(".".join, EXPORTS),
    "flash_attn",
    "raw",
    "transformers.fuse_loss",
    "transformers.register",
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_example(name, monkeypatch):
    if name == "megatron.DotProductAttention" and not importlib.util.find_spec("megatron"):
        pytest.skip("needs megatron-core")
    if name == "megatron.patch":
        # The other tests compare with Megatron as it is, so here it counts as not yet imported.
        monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
        for module in _patch._MEGATRON_MODULES:
            monkeypatch.delitem(sys.modules, module, raising=False)

    names = {export: attrgetter(f"{surface}.{export}")(warpmax) for surface, export in EXPORTS}
    (example,) = doctest.DocTestFinder(recurse=False).find(
        attrgetter(name)(warpmax), globs={"torch": torch, "warpmax": warpmax, **names}
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
