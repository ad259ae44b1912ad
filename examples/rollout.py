"""Generates from a paged cache, and scores the same tokens in a training pass.

Given the same inputs, a layer's attention has the same bits in both. The logits need not, since
PyTorch's matrix products are not batch-invariant.

Usage: rollout.py [a causal language model with full attention]
"""

import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import warpmax

NAME = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
PAGES, PAGE_SIZE, NEW_TOKENS = 8, 16, 24

device = "cuda" if torch.cuda.is_available() else "cpu"
page_table = torch.randperm(PAGES, dtype=torch.int32, device=device)[None]
caches: dict[int, list[Tensor]] = {}
steps: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)  # each layer's q, k, v and out


def cached_attention(layer: Any, *given: Any, lengths: Tensor, **others: Any) -> Any:
    q, k, v = (tokens.transpose(1, 2) for tokens in given[:3])
    if layer.layer_idx not in caches:
        caches[layer.layer_idx] = [t.new_empty(PAGES, PAGE_SIZE, *t.shape[2:]) for t in (k, v)]
    k_cache, v_cache = caches[layer.layer_idx]
    out = warpmax.attention_cached(
        q, k_cache, v_cache, lengths, page_table=page_table, k=k, v=v, batch_invariant=True
    )
    steps[layer.layer_idx].append((q, k, v, out))
    return out, None


AttentionInterface.register("cached", cached_attention)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="cached").to(device)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer("The best way to learn is", return_tensors="pt").input_ids.to(device)

# The first step is the prompt, and each later one is a token.
cached, sampled = 0, []
with torch.no_grad():
    for _ in range(NEW_TOKENS):
        positions = torch.arange(cached, tokens.shape[1], device=device)[None]
        inputs = {"position_ids": positions, "lengths": positions[:, 0], "use_cache": False}
        logits = model(tokens[:, cached:], **inputs).logits[:, -1]
        chosen = logits.float().softmax(-1).multinomial(1)
        sampled.append(warpmax.log_probs(logits, chosen[:, 0]))
        cached, tokens = tokens.shape[1], torch.cat([tokens, chosen], 1)
print(tokenizer.decode(tokens[0]))

warpmax.transformers.register()
model.set_attn_implementation("warpmax")
model.config.batch_invariant_attention = True
scored = warpmax.log_probs(model(tokens[:, :-1]).logits, tokens[:, 1:])[0, -NEW_TOKENS:]
scored.sum().backward()
print(f"Largest difference in log-probability: {(scored - torch.cat(sampled)).abs().max():.1e}")

differing = 0
for calls in steps.values():
    q, k, v, decoded = (torch.cat(tensors, 1) for tensors in zip(*calls, strict=True))
    trained = warpmax.attention(q.requires_grad_(), k, v, causal=True, batch_invariant=True)
    differing += int((trained != decoded).sum())
print(f"Numbers of attention that differ between decoding and training: {differing}")
