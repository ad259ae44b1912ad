"""One switch that sends a program's own calls of PyTorch to warpmax."""

import functools
import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .. import _arguments
from .._loss import cross_entropy
from .._ops.extension import native
from .flash_attn import stand_in_for_flash_attn

_CACHE_TAG = " warpmax force="


class _Settings(NamedTuple):
    attention: bool = False
    softmax: bool = False
    cross_entropy: bool = False
    force: bool = False


class Switch:
    """What `enable` returns. It counts the calls of all threads for as long as it is on."""

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        self._counts_at_start = Counter(native.switch_counts())
        self._counts_at_end: Counter[tuple[str, str]] | None = None
        _switches.append(self)
        _follow_the_newest()

    def _counts(self) -> Counter[tuple[str, str]]:
        return (self._counts_at_end or Counter(native.switch_counts())) - self._counts_at_start

    @property
    def served(self) -> Counter[str]:
        """The calls that warpmax took, by the name of PyTorch's function."""
        return Counter({name: n for (name, reason), n in self._counts().items() if not reason})

    @property
    def left(self) -> Counter[tuple[str, str]]:
        """The calls that went to PyTorch, by the function's name and the reason."""
        return Counter({key: n for key, n in self._counts().items() if key[1]})

    def report(self) -> str:
        """`served` and `left` as a table."""
        rows = [("Function", "Calls", "Ran on")] + [
            (name, f"{count:,}", f"PyTorch: {reason}" if reason else "warpmax")
            for (name, reason), count in self._counts().items()
        ]
        names, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:{names}}  {count:>{counts}}  {on}" for name, count, on in rows)

    def disable(self) -> None:
        """Gives the calls back to PyTorch, or to an earlier switch that is still on."""
        if self in _switches:
            _switches.remove(self)
            _follow_the_newest()
            self._counts_at_end = Counter(native.switch_counts())

    def __enter__(self) -> "Switch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


_switches: list[Switch] = []


def _are_compiled(*tensors: Tensor | None) -> bool:
    """Whether `torch.compile` is tracing plain tensors, and not export or a user's own mode."""
    return (
        CompileContext.current_compile_id() is not None
        and not torch.compiler._is_exporting_flag
        and all(t is None or type(t) in (FakeTensor, FunctionalTensor) for t in tensors)
    )


def _cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """PyTorch's does not keep the logits, so a program may change them before the backward pass."""
    keeps = torch.is_grad_enabled() and logits.requires_grad
    return cross_entropy(logits.clone() if keeps else logits, target, **options)


@functools.cache
def _install() -> None:
    native.install_switch(_are_compiled, _cross_entropy)
    # The compiler's dispatcher remembers which kernel it chose.
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()


def _follow_the_newest() -> None:
    _install()
    settings = _switches[-1]._settings if _switches else _Settings()
    native.set_switch(*settings)
    # Or the compiler's cache on disk would give our graphs to programs that have no switch.
    tag = re.sub(f"{_CACHE_TAG}(True|False)", "", torch.compiler.config.cache_key_tag)
    ours = f"{_CACHE_TAG}{settings.force}" if settings.attention else ""
    torch.compiler.config.cache_key_tag = tag + ours


def enable(
    *,
    attention: bool = True,
    softmax: bool = True,
    cross_entropy: bool = True,
    flash_attn: bool = False,
    force: bool = False,
) -> Switch:
    """Takes PyTorch's own calls, in all threads, where warpmax is known to be at least as fast.

    A call keeps PyTorch's meaning, and all other calls go to PyTorch unchanged. The result can be
    used in a `with` statement.

    Args:
        attention: Take `scaled_dot_product_attention`.
        softmax: Take `softmax` and `log_softmax`.
        cross_entropy: Take `cross_entropy`.
        flash_attn: Let `import flash_attn` find `warpmax.flash_attn`, unless the real one is
            installed. This cannot be undone.
        force: Take every call that warpmax serves, whatever its speed.

    Example:
        >>> with warpmax.enable(force=True) as switch:
        ...     probs = torch.zeros(2).softmax(0)
        >>> switch.served
        Counter({'softmax': 1})
    """
    given = zip((attention, softmax, cross_entropy, force), _Settings._fields, strict=True)
    settings = _Settings(*(_arguments.flag(value, name) for value, name in given))
    if _arguments.flag(flash_attn, "flash_attn"):
        stand_in_for_flash_attn()
    return Switch(settings)
