"""The mask that a model carries from our mask function to its layers: a rule, not a matrix."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from .._arguments import Align, Window
from .._compact_masks import outside_ranges
from .._window import diagonal_keys, outside


class Documents(NamedTuple):
    """Where documents start among the tokens of a whole batch, as `attention_varlen` takes it."""

    offsets_q: Tensor
    offsets_k: Tensor
    longest_q: int
    longest_k: int

    def to(self, device: torch.device) -> "Documents":
        return Documents(self.offsets_q.to(device), self.offsets_k.to(device), *self[2:])

    def ranges(self, batch: int, queries: int, keys: int, window: Window) -> Tensor:
        """`[B, 1, Sq, 1, 2]`: what `window` shows each query of its own document."""
        device = self.offsets_q.device
        rows = torch.arange(batch, device=device)[:, None]
        tokens = rows * queries + torch.arange(queries, device=device)
        # Tokens before the first offset, and behind the last, are documents too.
        after = torch.bucketize(tokens, self.offsets_q.contiguous(), right=True)
        begin = pad(self.offsets_k, (1, 0))[after]
        end = torch.cat([self.offsets_k, self.offsets_k.new_full((1,), batch * keys)])[after]
        diagonal = (
            tokens + (self.offsets_k - self.offsets_q)[after.clamp_max(len(self.offsets_q) - 1)]
        )
        left, right = window
        if left is not None:
            begin = begin.maximum(diagonal - left)
        if right is not None:
            end = end.minimum(diagonal + right + 1)
        in_row = torch.stack([begin - rows * keys, end - rows * keys], -1)
        return in_row.clamp(0, keys).int()[:, None, :, None]


def _on_the_matrix(name: str) -> Callable[..., Any]:
    return lambda mask, *arguments: getattr(mask.matrix(), name)(*arguments)


class Mask:
    """What `window`, `align`, `hide`, `ranges` and `documents` hide of the scores `[B, 1, Sq, Sk]`.

    Some models add the mask to their own scores, or edit it. To them it acts as the matrix that
    `attn_implementation="eager"` would have built, the one form that every model reads rightly.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        window: Window = (None, None),
        align: Align = "bottom_right",
        hide: Tensor | None = None,
        ranges: Tensor | None = None,
        documents: Documents | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.window = window
        self.align = align
        self.hide = hide
        self.ranges = ranges
        self.documents = documents
        # Whether `position_ids` may mark documents; a tensor where only the device knows.
        self.may_be_packed: bool | Tensor = False
        # Kept by `packed_by` for the next layer, with the positions and their version.
        self.packed: tuple[Tensor, int | None, Mask] | None = None
        # The same for `parted_by`, with the offsets.
        self.parted: tuple[Documents, list[int | None], Tensor] | None = None
        self._matrix: Tensor | None = None

    def dim(self) -> int:
        return self.ndim

    def to(self, *arguments: Any, **options: Any) -> "Mask | Tensor":
        """A model that is split across devices moves each layer's arguments."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **options)
        if target.dtype != self.dtype or self._matrix is not None:
            return self.matrix().to(target)
        if target.device == self.device:
            return self
        moved = copy.copy(self)
        moved.device, moved.packed, moved.parted = target.device, None, None
        moved.hide = None if self.hide is None else self.hide.to(target.device)
        moved.ranges = None if self.ranges is None else self.ranges.to(target.device)
        moved.documents = None if self.documents is None else self.documents.to(target.device)
        if isinstance(self.may_be_packed, Tensor):
            moved.may_be_packed = self.may_be_packed.to(target.device)
        return moved

    def current(self) -> "Mask | Tensor":
        """The matrix once the model has had it, as it may have written to it."""
        return self if self._matrix is None else self._matrix

    def matrix(self) -> Tensor:
        """0 where visible, and the lowest number where hidden."""
        if self._matrix is None:
            if not torch.compiler.is_compiling():
                warnings.warn(
                    "This model reads its attention mask itself, so warpmax builds the whole "
                    "mask. Layers that compute their own attention do not run on warpmax.",
                    stacklevel=1,
                )
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self._matrix = zeros.masked_fill_(self._hidden(), torch.finfo(self.dtype).min)
        return self._matrix

    def _hidden(self) -> Tensor:
        batch, _, queries, keys = self.shape
        if self.documents is not None:
            hidden = outside_ranges(
                self.documents.ranges(batch, queries, keys, self.window), 0, keys
            )
        else:
            diagonal = diagonal_keys(queries, keys, self.align, self.device)
            hidden = outside(self.window, diagonal, torch.arange(keys, device=self.device))
        if self.ranges is not None:
            hidden = hidden | outside_ranges(self.ranges, 0, keys)
        return hidden if self.hide is None else hidden | self.hide

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(cls, cls.matrix, (arguments, options or {}))
        return function(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.matrix(), name)

    # Python looks operators up on the class, past `__getattr__`.
    __getitem__, __setitem__ = _on_the_matrix("__getitem__"), _on_the_matrix("__setitem__")
    __add__, __radd__ = _on_the_matrix("__add__"), _on_the_matrix("__radd__")
    __sub__, __rsub__ = _on_the_matrix("__sub__"), _on_the_matrix("__rsub__")
    __mul__, __rmul__ = _on_the_matrix("__mul__"), _on_the_matrix("__rmul__")
    __truediv__, __neg__ = _on_the_matrix("__truediv__"), _on_the_matrix("__neg__")
    __eq__, __ne__ = _on_the_matrix("__eq__"), _on_the_matrix("__ne__")
    __lt__, __le__ = _on_the_matrix("__lt__"), _on_the_matrix("__le__")
    __gt__, __ge__ = _on_the_matrix("__gt__"), _on_the_matrix("__ge__")
    __hash__ = object.__hash__
