"""A mask function that is more than a band, as `ranges`: image blocks, chunks, prefixes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._compact_masks import MOST_RUNS, find_runs

# transformers composes masks from closures, and all that one factory makes share their code.
ALL_OF = masking_utils.and_masks().__code__


def as_ranges(description: dict[str, Any]) -> Tensor | None:
    """`description` has the arguments of `sdpa_mask` but the padding. None if it takes a matrix."""
    batch, queries, keys = (description[name] for name in ("batch_size", "q_length", "kv_length"))
    if queries <= 1 or batch == 0 or keys == 0:
        return None  # one row is small, and would cost each step of decoding a wait

    def shown(first: int, count: int) -> Tensor:
        rows = {"q_length": count, "q_offset": description["q_offset"] + first}
        return masking_utils.sdpa_mask(**description | rows, allow_is_causal_skip=False)

    probe = torch.empty(0, device=description["device"])
    if is_tracing(probe) or probe.is_meta:
        has_one_run = _has_one_run(description, lambda: shown(0, 1))
        return _single_runs(shown(0, queries)) if has_one_run else None
    ranges, most = find_runs(lambda rows: shown(rows.start, len(rows)), (batch, 1, queries, keys))
    return ranges if most <= MOST_RUNS else None


class _Unions(TorchFunctionMode):
    """Notes whether a mask function joins masks with `|`. A compiler sees into no closure."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in (Tensor.__or__, Tensor.bitwise_or, Tensor.new_zeros):
            self.found = True
        return function(*arguments, **options or {})


def _has_one_run(description: dict[str, Any], evaluate: Callable[[], Tensor]) -> bool:
    """Whether that is known without the values, which a traced call cannot count its runs from.

    transformers sets `use_vmap` for a model's own function. Of its own parts, a band, a chunk and a
    document are each one run, and so is what they have in common.
    """
    code = getattr(description["mask_function"], "__code__", None)
    if description["use_vmap"] or code is not ALL_OF:
        return False
    unions = _Unions()
    with unions:
        evaluate()
    return not unions.found


def _single_runs(shown: Tensor) -> Tensor:
    """By reductions, which a compiler fuses with the mask function."""
    keys = shown.shape[-1]
    count = shown.sum(-1)
    begin = shown.byte().argmax(-1)
    end = keys - shown.flip(-1).byte().argmax(-1)
    torch._assert_async(
        ((count == 0) | (count == end - begin)).all(),
        "warpmax took a mask function for one of transformers' own; pass it with use_vmap=True",
    )
    return torch.stack([begin, begin + count], -1).int()[..., None, :]
