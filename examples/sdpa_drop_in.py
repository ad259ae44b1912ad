"""Calls warpmax as one calls PyTorch's `scaled_dot_product_attention`."""

import torch

import warpmax

device = "cuda" if torch.cuda.is_available() else "cpu"
query = torch.randn(2, 8, 100, 64, device=device)  # [batch, heads, tokens, size]
key, value = torch.randn(2, 2, 2, 100, 64, device=device)  # two heads serve the eight
lengths = torch.tensor([100, 60], device=device).view(2, 1, 1, 1)
keep = torch.arange(100, device=device) < lengths

ours = warpmax.scaled_dot_product_attention(query, key, value, keep, enable_gqa=True)

theirs = torch.nn.functional.scaled_dot_product_attention(query, key, value, keep, enable_gqa=True)
print(f"Largest difference from PyTorch: {(ours - theirs).abs().max():.1e}")
