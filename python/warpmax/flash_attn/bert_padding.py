"""flash-attn's functions that take the padding out of a batch, and put it back."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .. import _arguments

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def __getattr__(name: str) -> Any:
    """flash-attn's module imports these two, and programs such as verl take them from there."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`.

    Example:
        >>> index_first_axis(torch.tensor([[1], [2], [3]]), torch.tensor([2, 0])).tolist()
        [[3], [1]]
    """
    _arguments.check_tensor(input, "input")
    _check_indices(indices)
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and `input` for a residual connection.

    Example:
        >>> rows, whole = index_first_axis_residual(torch.ones(3, 4), torch.tensor([2]))
        >>> len(rows), len(whole)
        (1, 3)
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`.

    Example:
        >>> index_put_first_axis(torch.tensor([[3], [1]]), torch.tensor([2, 0]), 3).tolist()
        [[1], [0], [3]]
    """
    _arguments.check_tensor(values, "values")
    _check_indices(indices)
    if values.shape[:1] != indices.shape:
        raise ValueError(
            f"indices got shape {list(indices.shape)}; "
            f"it takes one index for each row of a tensor of shape {list(values.shape)}"
        )
    zeros = values.new_zeros(first_axis_dim, *values.shape[1:])
    return zeros.index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `[B, S, ...]` end to end. It waits for the device.

    Args:
        attention_mask: `[B, S]`, nonzero for the tokens.
        unused_mask: `[B, S]`, nonzero for further slots to pack, which `seqused` leaves out.

    Returns:
        The tokens, their indices among the `B * S`, `cu_seqlens`, `max_seqlen` and `seqused`.

    Example:
        >>> ids = torch.tensor([[5, 6, 0], [7, 0, 0]])
        >>> tokens, indices, cu_seqlens, max_seqlen, seqused = unpad_input(ids, ids != 0)
        >>> tokens.tolist(), indices.tolist(), cu_seqlens.tolist(), max_seqlen, seqused.tolist()
        ([5, 6, 7], [0, 1, 3], [0, 2, 3], 2, [2, 1])
    """
    _check_mask(attention_mask, "attention_mask", hidden_states)
    kept = used = attention_mask.bool()
    if unused_mask is not None:
        _check_mask(unused_mask, "unused_mask", hidden_states)
        kept = used | unused_mask.bool()
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that each hold several sequences, without `seqused`.

    Args:
        attention_mask_in_length: `[B, S]`: the lengths of each row's sequences, then zeros.

    Example:
        >>> ids, lengths = torch.tensor([[5, 6, 7, 0]]), torch.tensor([[1, 2, 0, 0]])
        >>> tokens, _, cu_seqlens, _ = unpad_input_for_concatenated_sequences(ids, lengths)
        >>> tokens.tolist(), cu_seqlens.tolist()
        ([5, 6, 7], [0, 1, 3])
    """
    lengths = attention_mask_in_length
    _check_mask(lengths, "attention_mask_in_length", hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding.

    Example:
        >>> pad_input(torch.tensor([5, 6, 7]), torch.tensor([0, 1, 3]), 2, 3).tolist()
        [[5, 6, 0], [7, 0, 0]]
    """
    _arguments.check_tensor(hidden_states, "hidden_states")
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def _packed(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, longest


def _check_indices(indices: Tensor) -> None:
    _arguments.check_tensor(indices, "indices")
    if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices got shape {list(indices.shape)} and {indices.dtype}; "
            "it takes one dimension of int32 or int64"
        )


def _check_mask(mask: Tensor, name: str, hidden_states: Tensor) -> None:
    _arguments.check_tensor(hidden_states, "hidden_states")
    _arguments.check_tensor(mask, name)
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} got shape {list(mask.shape)}; it takes the [batch, tokens] "
            f"of hidden_states, whose shape is {list(hidden_states.shape)}"
        )
