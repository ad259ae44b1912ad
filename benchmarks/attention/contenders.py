"""A contender turns a cell's inputs into a call that gives `[B, S, H, D]`, or None if it cannot."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import (
    AuxRequest,
    and_masks,
    create_block_mask,
    flex_attention,
)
from torch.nn.attention.varlen import varlen_attn

import warpmax
from benchmarks.attention.cells import Inputs, Rule
from warpmax import _reference

Call = Callable[[], Tensor]
Contender = Callable[[Inputs], Call | None]

DETERMINISTIC = "warpmax deterministic"
SM80 = "warpmax sm80"
FLASH_2 = "FlashAttention-2"
FLEX = "FlexAttention"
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
        window=inputs.window,
        softcap=inputs.softcap,
        alibi_slopes=inputs.alibi_slopes,
        sink=inputs.sink,
        deterministic=deterministic or inputs.deterministic,
    )


def kernel_choice(name: str) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, WARPMAX_ATTENTION_KERNEL="sm80" if name == SM80 else "")


@contextlib.contextmanager
def settings(name: str, inputs: Inputs) -> Iterator[None]:
    """What a contender takes from the process, and not as an argument."""
    switch = inputs.deterministic and name not in OURS
    switch &= not torch.are_deterministic_algorithms_enabled()
    with kernel_choice(name), contextlib.ExitStack() as stack:
        if switch:
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


def _additive_mask(inputs: Inputs) -> Tensor | None:
    """As PyTorch would convert it, but before the clock starts. It holds the causal rule too."""
    q, slopes = inputs.q, inputs.alibi_slopes
    terms = [] if inputs.bias is None else [inputs.bias]
    if inputs.hide is not None:
        zeros = torch.zeros_like(inputs.hide, dtype=q.dtype)
        terms.append(zeros.masked_fill(inputs.hide, -torch.inf))
    if inputs.window or slopes is not None or (inputs.causal and terms):
        shape = (1, 1 if slopes is None else q.shape[2], q.shape[1], inputs.k.shape[1])
        zeros = torch.zeros(shape, device=q.device)
        band = _reference.scores(
            zeros, causal=inputs.causal, window=inputs.window, alibi_slopes=slopes
        )
        terms.append(band.to(q.dtype))
    return sum(terms[1:], terms[0]) if terms else None


def pytorch(backend: SDPBackend | None, inputs: Inputs) -> Call | None:
    if inputs.offsets is not None or inputs.softcap or inputs.sink is not None:
        return None
    qkv, mask = _heads_first(inputs), _additive_mask(inputs)
    if mask is not None and backend == SDPBackend.FLASH_ATTENTION:
        return None
    # Beside a mask the flag lets a fused back end skip tiles, but the math back end refuses it.
    causal = inputs.causal and (mask is None or backend is not None)
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    if causal and queries != keys:  # the flag aligns at the top left
        mask, causal = causal_lower_right(queries, keys) if mask is None else mask, False
    grouped = qkv[0].shape[1] != qkv[1].shape[1]

    def call() -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *qkv, mask, inputs.dropout_p, causal, enable_gqa=grouped
            ).transpose(1, 2)

    return call


def pytorch_math(inputs: Inputs) -> Call | None:
    """Only where a fused back end may be missing or slower. The others' scores would not fit."""
    may_be_best = inputs.q.dtype == torch.float32 or inputs.q.shape[3] > 256
    return pytorch(SDPBackend.MATH, inputs) if may_be_best else None


def pytorch_varlen(inputs: Inputs) -> Call | None:
    if inputs.offsets is None:
        return None
    arguments, window = _ragged_arguments(inputs), (-1, 0 if inputs.causal else -1)
    return lambda: torch.as_tensor(varlen_attn(*arguments, window_size=window))[None]


def needs_flex(inputs: Inputs) -> bool:
    options = inputs.bias, inputs.shows, inputs.window, inputs.softcap, inputs.alibi_slopes
    return any(option is not None for option in (*options, inputs.sink))


def _mask_rule(inputs: Inputs) -> Rule | None:
    shift = inputs.k.shape[1] - inputs.q.shape[1]
    rules: list[Rule] = [] if inputs.shows is None else [inputs.shows]
    if inputs.causal:
        rules.append(lambda b, h, i, j: j <= i + shift)
    if inputs.window:
        first, last = shift - inputs.window[0], shift + inputs.window[1]
        rules.append(lambda b, h, i, j: (j >= i + first) & (j <= i + last))
    return and_masks(*rules) if len(rules) > 1 else next(iter(rules), None)


def _score_rule(inputs: Inputs) -> Callable[..., Tensor] | None:
    bias, softcap, slopes = inputs.learned_bias, inputs.softcap, inputs.alibi_slopes
    if bias is None and softcap is None and slopes is None:
        return None
    shift = inputs.k.shape[1] - inputs.q.shape[1]

    def rule(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[0, h, i, j]
        if slopes is not None:
            score = score - slopes[h] * (i + shift - j).abs()
        return score

    return rule


def _flex_with_sink(q: Tensor, k: Tensor, v: Tensor, sink: Tensor, **options: Any) -> Tensor:
    results: Any = flex_attention(q, k, v, return_aux=AuxRequest(lse=True), **options)
    out, aux = results
    return (out * torch.sigmoid(aux.lse - sink[:, None])[..., None]).to(q.dtype)


def flex(inputs: Inputs) -> Call | None:
    """It gets the mask as a rule, and its block mask is built before the clock starts."""
    if not needs_flex(inputs):
        return None
    torch.compiler.reset()
    # Or the backward pass could be run, and so timed, only once.
    functorch_config.donated_buffer = False
    (batch, queries, heads, _), (_, keys, key_heads, _) = inputs.q.shape, inputs.k.shape
    options: dict[str, Any] = {"score_mod": _score_rule(inputs), "enable_gqa": heads != key_heads}
    if (shows := _mask_rule(inputs)) is not None:
        options["block_mask"] = create_block_mask(
            shows, batch, None, queries, keys, inputs.q.device
        )
    function: Callable[..., Any] = flex_attention
    if inputs.sink is not None:
        function, options["sink"] = _flex_with_sink, inputs.sink
    attend = partial(torch.compile(function, dynamic=False), *_heads_first(inputs), **options)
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
    FLASH_2: partial(pytorch, SDPBackend.FLASH_ATTENTION),
    "FlashAttention-3": flash_attention_3,
    FLEX: flex,
    "PyTorch varlen": pytorch_varlen,
}
MODEL_CONTENDERS: dict[str, Contender] = {
    **{name: GPU_CONTENDERS[name] for name in ("warpmax", SM80, "cuDNN", FLASH_2)},
    "memory-efficient": partial(pytorch, SDPBackend.EFFICIENT_ATTENTION),
    "math": pytorch_math,
    FLEX: flex,
}
# On any device, PyTorch picks the back end here.
CPU_CONTENDERS: dict[str, Contender] = {
    "warpmax": ours,
    "PyTorch": partial(pytorch, None),
}
