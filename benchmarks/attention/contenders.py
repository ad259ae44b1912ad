"""A contender turns a cell's inputs into a call that gives `[B, S, H, D]`, or None if it cannot."""

import contextlib
import importlib
import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import warpmax
from benchmarks.attention.cells import Inputs

Call = Callable[[], Tensor]
Contender = Callable[[Inputs], Call | None]

DETERMINISTIC = "warpmax deterministic"
SM80 = "warpmax sm80"
OURS = ("warpmax", DETERMINISTIC, SM80)


def _ragged_arguments(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int]:
    assert inputs.offsets is not None
    q, k, v = inputs.q[0], inputs.k[0], inputs.v[0]
    return q, k, v, inputs.offsets, inputs.offsets, inputs.longest, inputs.longest


def _heads_first(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)


def ours(inputs: Inputs, deterministic: bool = False) -> Call:
    if inputs.offsets is not None:
        arguments = _ragged_arguments(inputs)
        return lambda: warpmax.attention_varlen(
            *arguments, causal=inputs.causal, deterministic=deterministic
        )[None]
    return partial(
        warpmax.attention,
        inputs.q,
        inputs.k,
        inputs.v,
        causal=inputs.causal,
        dropout_p=inputs.dropout_p,
        bias=inputs.bias,
        hide=inputs.hide,
        deterministic=deterministic,
    )


def kernel_choice(name: str) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, WARPMAX_ATTENTION_KERNEL="sm80" if name == SM80 else "")


def pytorch(backend: SDPBackend | None, inputs: Inputs) -> Call | None:
    if inputs.offsets is not None:
        return None
    qkv, mask = _heads_first(inputs), inputs.bias
    if inputs.hide is not None:
        # As PyTorch would convert it, but before the clock starts.
        mask = torch.zeros_like(inputs.hide, dtype=inputs.q.dtype).masked_fill(
            inputs.hide, -torch.inf
        )
    if mask is not None and backend == SDPBackend.FLASH_ATTENTION:
        return None
    grouped = qkv[0].shape[1] != qkv[1].shape[1]

    def call() -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *qkv, mask, inputs.dropout_p, inputs.causal, enable_gqa=grouped
            ).transpose(1, 2)

    return call


def pytorch_varlen(inputs: Inputs) -> Call | None:
    if inputs.offsets is None:
        return None
    arguments, window = _ragged_arguments(inputs), (-1, 0 if inputs.causal else -1)
    return lambda: torch.as_tensor(varlen_attn(*arguments, window_size=window))[None]


def flex(inputs: Inputs) -> Call | None:
    """It gets the mask as a rule, and its block mask is built before the clock starts."""
    bias, shows = inputs.bias, inputs.shows
    if bias is None and shows is None:
        return None
    torch.compiler.reset()
    # Or the backward pass could be run, and so timed, only once.
    functorch_config.donated_buffer = False
    attend = partial(torch.compile(flex_attention, dynamic=False), *_heads_first(inputs))
    if bias is not None:
        attend = partial(attend, score_mod=lambda score, b, h, i, j: score + bias[0, h, i, j])
    if shows is not None:
        batch, queries, keys = inputs.q.shape[0], inputs.q.shape[1], inputs.k.shape[1]
        mask = create_block_mask(shows, batch, None, queries, keys)
        attend = partial(attend, block_mask=mask)
    return lambda: torch.as_tensor(attend()).transpose(1, 2)


def flash_attention_3(inputs: Inputs) -> Call | None:
    try:
        module = importlib.import_module("flash_attn_interface")
    except ImportError:
        return None
    if inputs.bias is not None or inputs.hide is not None or inputs.dropout_p:
        return None
    if inputs.offsets is not None:
        arguments = _ragged_arguments(inputs)
        return lambda: module.flash_attn_varlen_func(*arguments, causal=inputs.causal)[None]
    return partial(module.flash_attn_func, inputs.q, inputs.k, inputs.v, causal=inputs.causal)


GPU_CONTENDERS: dict[str, Contender] = {
    "warpmax": ours,
    DETERMINISTIC: partial(ours, deterministic=True),
    SM80: ours,
    "cuDNN": partial(pytorch, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention-2": partial(pytorch, SDPBackend.FLASH_ATTENTION),
    "FlashAttention-3": flash_attention_3,
    "FlexAttention": flex,
    "PyTorch varlen": pytorch_varlen,
}
CPU_CONTENDERS: dict[str, Contender] = {
    "warpmax": ours,
    "PyTorch": partial(pytorch, None),
}
