"""flash-attn's rotary position embeddings.

After a function has written in place, go on with the tensor that it returns, as with flash-attn:
only that one has the rotation's gradient.
"""

import torch
from torch import Tensor, nn
from torch.types import Device

from ... import _arguments
from .._options import integer, unstacked
from .._rotation import joined, pairs, rotated, turned, written_over
from ..ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of features by a right angle.

    Example:
        >>> rotate_half(torch.tensor([1, 2, 3, 4])).tolist()
        [-3, -4, 1, 2]
    """
    _arguments.check_tensor(x, "x")
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"x got shape {list(x.shape)}; it takes an even number of features")
    first, second = pairs(x, interleaved)
    return joined(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`apply_rotary_emb` with a row of angles for each token, `[S, R / 2]` or `[B, S, R / 2]`.

    Types promote as in PyTorch, and `cos` and `sin` get gradients.

    Example:
        >>> x, cos, sin = torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 1), torch.ones(1, 1)
        >>> apply_rotary_emb_torch(x, cos, sin).flatten()
        tensor([-2.,  1.])
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        _arguments.check_tensor(tensor, name)
    return turned(x, cos, sin, interleaved, torch.promote_types(x.dtype, cos.dtype))


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first `R` features of each head by the angles of its token's position.

    Args:
        x: `[B, S, H, D]`, or `[total, H, D]` with `cu_seqlens` and `max_seqlen`.
        cos: `[positions, R / 2]`, as is `sin`. They get no gradient.
        interleaved: Pairs neighbouring features, and not those of the two halves.
        seqlen_offsets: The position of each sequence's first token, as one int or `[B]`.

    Example:
        >>> x, cos, sin = torch.tensor([[[[1.0, 2.0, 3.0]]]]), torch.zeros(1, 1), torch.ones(1, 1)
        >>> apply_rotary_emb(x, cos, sin).flatten()
        tensor([-2.,  1.,  3.])
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`apply_rotary_emb` in place on q and k, the second with `cos_k` and `sin_k` if given.

    Args:
        qkv: `[B, S, 3, H, D]`, or `[B, S, num_heads_q + 2 * Hk, D]`.

    Example:
        >>> qkv, cos, sin = torch.ones(1, 1, 3, 1, 2), torch.zeros(1, 1), torch.ones(1, 1)
        >>> apply_rotary_emb_qkv_(qkv, cos, sin).flatten()
        tensor([-1.,  1., -1.,  1.,  1.,  1.])
    """
    _arguments.check_tensor(qkv, "qkv")
    is_stacked = qkv.dim() == 5 and qkv.shape[2] == 3
    q, k, v = qkv.unbind(2) if is_stacked else qkv.split(_head_counts(qkv, num_heads_q), 2)
    for_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = rotated(k, *for_keys, interleaved, seqlen_offsets)
    return written_over(qkv, torch.stack((q, k, v), 2) if is_stacked else torch.cat((q, k, v), 2))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """`apply_rotary_emb` in place on the keys of `[B, S, 2, H, D]`.

    Example:
        >>> kv, cos, sin = torch.ones(1, 1, 2, 1, 2), torch.zeros(1, 1), torch.ones(1, 1)
        >>> apply_rotary_emb_kv_(kv, cos, sin).flatten()
        tensor([-1.,  1.,  1.,  1.])
    """
    k, v = unstacked(kv, "kv", "batch", "tokens")
    return written_over(kv, torch.stack((rotated(k, cos, sin, interleaved, seqlen_offsets), v), 2))


def _head_counts(qkv: Tensor, num_heads_q: int | None) -> list[int]:
    if qkv.dim() == 4 and num_heads_q is not None:
        heads = integer(num_heads_q, "num_heads_q")
        others = qkv.shape[2] - heads
        if heads >= 0 and others >= 0 and others % 2 == 0:
            return [heads, others // 2, others // 2]
    raise ValueError(
        f"qkv got shape {list(qkv.shape)} with num_heads_q={num_heads_q}; it takes "
        "[batch, tokens, 3, heads, size] or [batch, tokens, num_heads_q + 2 * key heads, size]"
    )


class RotaryEmbedding(nn.Module):
    """Keeps the tables of `dim` features, and applies them in place.

    With a `scale_base` it is xPos: queries are also scaled by their position, and keys inversely.
    Subclasses in models' own code use flash-attn's private names, so those are kept.

    Example:
        >>> q, kv = RotaryEmbedding(8)(torch.randn(1, 5, 4, 16), torch.randn(1, 5, 2, 4, 16))
        >>> q.shape
        torch.Size([1, 5, 4, 16])
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.base = float(base)
        self.interleaved = interleaved
        self.scale_base = scale_base
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the `qkv` of `apply_rotary_emb_qkv_`, or q and a `kv` of `[B, S, 2, H, D]`.

        The tables grow to `max_seqlen` positions. A tensor as `seqlen_offset` needs it, unless
        they are long enough already.
        """
        _arguments.check_tensor(qkv, "qkv")
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise ValueError(
                "max_seqlen got None; with a tensor as seqlen_offset, "
                "the first call takes the number of positions"
            )
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        layout = self.interleaved, seqlen_offset
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, *layout, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, *layout)

    def _compute_inv_freq(self, device: Device = None) -> Tensor:
        return 1 / self.base ** (self._even_features(device) / self.dim)

    def _compute_scale(self, device: Device) -> Tensor:
        return (self._even_features(device) + 0.4 * self.dim) / (1.4 * self.dim)

    def _even_features(self, device: Device) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _update_cos_sin_cache(
        self, seqlen: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not self._is_stale():
            return
        # A model that was cast to half precision has rounded its buffers, too coarsely for angles.
        is_rounded = self.inv_freq.dtype != torch.float32
        frequencies = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=frequencies.device)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            bases = self._compute_scale(device) if is_rounded else self.scale
            factors = bases.to(cos.device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((t / factors).to(dtype) for t in (cos, sin))
            cos, sin = cos * factors, sin * factors
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen

    def _is_stale(self) -> bool:
        """Autograd cannot save tables that were made in inference mode."""
        if torch.compiler.is_compiling() or self._cos_cached is None:
            return False
        return self._cos_cached.is_inference() and not torch.is_inference_mode_enabled()
