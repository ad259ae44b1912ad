"""Calls warpmax as one calls flash-attn: only the import differs."""

import torch

from warpmax.flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = [100, 28, 72]
qkv = torch.randn(sum(lengths), 3, 8, 64, device=device)  # [tokens, 3, heads, size]
cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)

packed = flash_attn_varlen_qkvpacked_func(
    qkv, cu_seqlens, max(lengths), causal=True, window_size=(32, -1)
)

alone = [
    flash_attn_qkvpacked_func(sequence[None], causal=True, window_size=(32, -1))[0]
    for sequence in qkv.split(lengths)
]
print(f"Largest difference from each sequence alone: {(packed - torch.cat(alone)).abs().max():.1e}")
