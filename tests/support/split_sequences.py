"""Calls over a split sequence, and the single call that each must equal."""

import itertools
import math
import random
from dataclasses import dataclass

import torch

import warpmax


def held_tokens(layout, rank, ranks, tokens, offsets=None):
    """The layouts as the manual states them. Tokens outside the documents are cut like one."""
    every = torch.arange(tokens)
    if layout == "contiguous":
        return every.view(ranks, -1)[rank]
    documents = [every] if offsets is None else every.tensor_split(offsets.tolist())
    chunks = [d.view(2 * ranks, len(d) // (2 * ranks)) for d in documents]
    return torch.cat([c[i] for c in chunks for i in (rank, 2 * ranks - 1 - rank)])


@dataclass
class Case:
    layout: str
    ranks: int
    tensors: dict  # q, k, v and perhaps a sink, all whole
    options: dict
    packing: dict
    grads: tuple  # of out and of lse

    def held(self, rank):
        tokens = self.tensors["q"].shape[-3]
        return held_tokens(self.layout, rank, self.ranks, tokens, self.packing.get("cu_seqlens"))

    def part(self, name, tensor, rank):
        if "sink" in name:
            return tensor
        return tensor.index_select(-1 if name == "lse" else -3, self.held(rank).to(tensor.device))

    def inputs(self, rank):
        return {n: self.part(n, t, rank).detach().requires_grad_() for n, t in self.tensors.items()}

    def grads_of(self, rank):
        return [self.part(n, g, rank) for n, g in zip(("out", "lse"), self.grads, strict=True)]

    def whole(self):
        """The results and gradients of one process, by name."""
        inputs = {name: t.detach().requires_grad_() for name, t in self.tensors.items()}
        options = {**inputs, **self.options, "return_lse": True}
        if self.packing:
            offsets = [self.packing["cu_seqlens"]] * 2
            longest = [self.packing.get("max_seqlen", len(inputs["q"]))] * 2
            used = dict.fromkeys(["seqused_q", "seqused_k"], self.packing.get("seqused"))
            qkv = [options.pop(name) for name in "qkv"]
            results = warpmax.attention_varlen(*qkv, *offsets, *longest, **used, **options)
        else:
            results = warpmax.attention(**options)
        return named(results, inputs, self.grads)


def named(results, inputs, grads):
    gradients = torch.autograd.grad(results, list(inputs.values()), grads)
    return dict(zip(["out", "lse", *inputs], [*results, *gradients], strict=True))


def random_case(seed, ranks, device, dtype=torch.float64, heads=None):
    """Windows end inside chunks, on their edges and beyond them. Documents may be empty."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    layout = pick.choice(["contiguous", "zigzag"])
    heads = heads or pick.choice([1, 4, 6])
    key_heads = pick.choice([count for count in (1, 2, 3, heads) if heads % count == 0])
    batch, packing = pick.randint(1, 4), {}
    if pick.random() < 0.5:
        tokens = 2 * ranks * pick.choice([1, 2, 5, 9])
        leading = (batch, tokens)
    else:
        step = 2 * ranks if layout == "zigzag" else pick.choice([1, 3, 7])
        slots = [step * pick.choice([0, 1, 2, 7]) for _ in range(batch)]
        offsets = list(itertools.accumulate(slots, initial=step * pick.choice([0, 0, 1])))
        tokens = 2 * ranks * max(math.ceil(offsets[-1] / (2 * ranks)) + seed % 2, 1)
        leading = (tokens,)
        integers = {"device": device, "dtype": pick.choice([torch.int32, torch.int64])}
        packing["cu_seqlens"] = torch.tensor(offsets, **integers)
        if pick.random() < 0.5:
            packing["seqused"] = torch.tensor([pick.randint(0, s + 1) for s in slots], **integers)
        if pick.random() < 0.7:
            packing["max_seqlen"] = pick.choice([max(slots), max(slots), max(slots) // 2, 1000])

    def randn(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype).to(device)

    def bound():
        return pick.choice([None, 0, 1, tokens // ranks, pick.randint(0, tokens), 2**40])

    working = torch.promote_types(dtype, torch.float32)
    tensors = {"q": randn(*leading, heads, 8), "k": randn(*leading, key_heads, 8)}
    tensors["v"] = randn(*leading, key_heads, 5)
    if pick.random() < 0.3:
        tensors["sink"] = randn(heads, dtype=working)
    options = {"causal": pick.random() < 0.5}
    for name, value in {
        "window": (bound(), bound()),
        "alibi_slopes": randn(*pick.choice([(), (batch,)]), heads, dtype=working).abs() / 4,
        "softcap": 2.0,
        "scale": -0.7,
    }.items():
        if pick.random() < 0.4:
            options[name] = value
    grads = randn(*leading, heads, 5), randn(*leading[:-1], heads, tokens, dtype=working)
    return Case(layout, ranks, tensors, options, packing, grads)
