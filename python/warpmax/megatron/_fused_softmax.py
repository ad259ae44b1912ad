"""The classes of `megatron.core.fusions.fused_softmax`."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.softmax import gradient_from_y
from .._softmax import softmax
from .._window import key_offsets, outside
from ._masks import is_causal, mask_type_name, window_of


def _forward(
    ctx: Any, x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool
) -> Tensor:
    y = softmax(x, scale=float(scale), hide=mask, causal=causal)
    ctx.save_for_backward(y)
    ctx.scale, ctx.causal = float(scale), causal
    return y


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    right = 0 if ctx.causal else None
    return gradient_from_y(grad, ctx.saved_tensors[0], scale=ctx.scale, right=right)


class ScaledSoftmax(torch.autograd.Function):
    """`apply(inputs, scale)` is `warpmax.scaled_softmax`.

    Example:
        >>> ScaledSoftmax.apply(torch.zeros(2), 0.125)
        tensor([0.5000, 0.5000])
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float | Tensor) -> Tensor:
        return _forward(ctx, inputs, None, scale, causal=False)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor, None]:
        return _backward(ctx, output_grads), None


class ScaledMaskedSoftmax(torch.autograd.Function):
    """`apply(inputs, mask, scale)` is `warpmax.scaled_masked_softmax`.

    Example:
        >>> ScaledMaskedSoftmax.apply(torch.zeros(2), torch.tensor([True, False]), 0.125)
        tensor([0., 1.])
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: float | Tensor) -> Tensor:
        return _forward(ctx, inputs, mask, scale, causal=False)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor, None, None]:
        return _backward(ctx, output_grads), None, None


class ScaledUpperTriangMaskedSoftmax(torch.autograd.Function):
    """`apply(inputs, scale)` is `warpmax.scaled_upper_triang_masked_softmax`.

    Example:
        >>> ScaledUpperTriangMaskedSoftmax.apply(torch.zeros(1, 2, 2), 0.125)
        tensor([[[1.0000, 0.0000],
                 [0.5000, 0.5000]]])
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float | Tensor) -> Tensor:
        return _forward(ctx, inputs, None, scale, causal=True)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor, None]:
        return _backward(ctx, output_grads), None


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Megatron's class without its limits.

    With fusion on, every shape and dtype takes the kernels, and the mask type, the caller's mask,
    `window_size` and `softmax_offset` all apply together. With fusion off it is Megatron's unfused
    path. The constructor's checks raise `AssertionError`, as Megatron's do.

    Example:
        >>> layer = FusedScaleMaskSoftmax(False, False, "causal", True, None, True, None)
        >>> layer(torch.zeros(1, 1, 2, 2), None)
        tensor([[[[1.0000, 0.0000],
                  [0.5000, 0.5000]]]])
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: enum.Enum | str,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
        window_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise AssertionError("both fp16 and bf16 flags cannot be active at the same time.")
        if scale is not None and not softmax_in_fp32:
            raise AssertionError("softmax should be in fp32 when scaled")
        mask_type_name(attn_mask_type)
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale
        self.window_size = window_size

    def forward(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        """`input` is `[b, np, sq, sk]`, `mask` is True where hidden, `softmax_offset` is `[np]`."""
        if input.dim() != 4:
            raise AssertionError(f"input got shape {list(input.shape)}; it takes [b, np, sq, sk]")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask, softmax_offset)
        return self.forward_torch_softmax(input, mask, softmax_offset)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        return bool(self.scaled_masked_softmax_fusion)

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        return 1

    def forward_fused_softmax(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        if softmax_offset is not None:
            softmax_offset = softmax_offset.to(input.device).reshape(-1)
        return softmax(
            input,
            dtype=self._result_dtype(),
            scale=1.0 if self.scale is None else float(self.scale),
            hide=mask,
            causal=is_causal(self.attn_mask_type),
            window=window_of(self.window_size),
            sink=softmax_offset,
        )

    def forward_torch_softmax(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        result_dtype = self._result_dtype()
        scores = input if result_dtype is None else input.float()
        if self.scale is not None:
            scores = scores * self.scale
        mask = self._unfused_mask(scores, mask)
        if mask is not None:
            scores = self.mask_func(scores, mask)
        if softmax_offset is None:
            probs = torch.softmax(scores, -1)
        else:
            sink = softmax_offset.to(scores.device).reshape(1, -1, 1, 1)
            sink = sink.expand(scores.shape[0], -1, scores.shape[2], -1)
            probs = torch.softmax(torch.cat([scores, sink], -1), -1)[..., :-1]
        return probs if result_dtype is None else probs.to(result_dtype)

    def _result_dtype(self) -> torch.dtype | None:
        """The half type that an fp32 softmax is cast back to; None keeps the input's type."""
        if not (self.input_in_float16 and self.softmax_in_fp32):
            return None
        return torch.float16 if self.input_in_fp16 else torch.bfloat16

    def _unfused_mask(self, scores: Tensor, mask: Tensor | None) -> Tensor | None:
        """Unfused, the mask type counts only if it is `causal` and no window or mask is given."""
        sq, sk = scores.shape[2:]
        window = window_of(self.window_size)
        if window is None:
            if mask is not None or sq == 1 or mask_type_name(self.attn_mask_type) != "causal":
                return mask
            if sq != sk:
                raise AssertionError("causal mask is only for self attention")
            window = (None, 0)
        hidden = outside(window, 0, key_offsets(sq, sk, "bottom_right", scores.device)).expand(
            sq, sk
        )
        return hidden if mask is None else mask | hidden
