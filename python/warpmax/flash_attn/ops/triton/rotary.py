"""flash-attn's rotary kernel, which models such as ModernBERT call in their own Functions."""

from torch import Tensor

from ..._rotation import rotated, written_over

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`layers.rotary.apply_rotary_emb`, which with `conjugate` turns the other way.

    Example:
        >>> x, cos, sin = torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 1), torch.ones(1, 1)
        >>> apply_rotary(x, cos, sin, conjugate=True).flatten()
        tensor([ 2., -1.])
    """
    result = rotated(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen, conjugate)
    return written_over(x, result) if inplace else result
