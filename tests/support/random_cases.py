"""Random arguments for softmax and attention, on the CPU. `rng` is a `random.Random`."""

import itertools
import math

import torch
from accuracy import ALL_TYPES, HALF_TYPES, randn, random_mask

# The float64 reference takes most of a case's time, in proportion to these.
MOST_SCORES = 120_000
MOST_TOKEN_NUMBERS = 300_000

TUNED_SIZES = [*((size, size) for size in (16, 32, 64, 80, 96, 128, 192, 256)), (192, 128)]
LARGEST_SIZES = (512, 512)


def chance(rng, probability):
    return rng.random() < probability


def laid_out(rng, tensor):
    """The same values, in memory that is permuted, padded, stepped or offset. The gaps hold NaN."""
    if tensor.dim() == 0 or chance(rng, 0.4):
        return tensor
    dims = list(range(tensor.dim()))
    if chance(rng, 0.6):  # rows stay on 16-byte boundaries, so no copy is made for the kernels
        order = [*rng.sample(dims[:-1], len(dims) - 1), dims[-1]]
        start, step, pad = rng.choice([0, 16]), 1, -tensor.shape[-1] % 16 + rng.choice([0, 16])
    else:
        order = rng.sample(dims, len(dims)) if chance(rng, 0.4) else dims
        start, step, pad = rng.randint(0, 9), rng.choice([1, 1, 2]), rng.randint(0, 9)
    permuted = tensor.permute(order)
    end = start + permuted.shape[-1] * step
    gap = torch.nan if tensor.is_floating_point() else 1
    view = permuted.new_full((*permuted.shape[:-1], end + pad), gap)[..., start:end:step]
    return view.copy_(permuted).permute([order.index(dim) for dim in dims])


def numbers(rng, shape, dtype, spread=1.0, may_expand=True):
    own = list(shape)
    if may_expand and len(own) > 1 and chance(rng, 0.06):
        own[0] = 1
    return laid_out(rng, randn(*own, device="cpu", dtype=dtype, spread=spread)).expand(shape)


def broadcast_shape(rng, shape):
    sizes = [rng.choice([size, 1]) for size in shape[:-1]]
    sizes.append(1 if chance(rng, 0.1) else shape[-1])
    return sizes[rng.choice([0, rng.randrange(len(shape))]) :]


def mask(rng, shape):
    sizes = broadcast_shape(rng, shape)
    if chance(rng, 0.5):
        hide = random_mask(*sizes, device="cpu", share=rng.choice([0.02, 0.4, 0.95]))
    else:  # in blocks, so that whole tiles are hidden or shown
        hide = random_mask(*sizes, device="cpu")
        for dim in range(len(sizes))[-2:]:
            hide = hide.index_select(dim, torch.arange(sizes[dim]) // rng.randint(40, 200))
    return laid_out(rng, hide.to(rng.choice([torch.bool, torch.uint8])))


def score_options(rng, shape, dtype, scales, without=()):
    """Mostly few at once, as the usual sets of options have code of their own."""
    batch, heads = (1, 1, 1, *shape)[-4:-2]

    def bias():
        bias_type = rng.choice([dtype, dtype, torch.float32])
        values = randn(*broadcast_shape(rng, shape), device="cpu", dtype=bias_type)
        hidden = random_mask(*values.shape, device="cpu", share=rng.choice([0, 0.05]))
        return laid_out(rng, values.masked_fill(hidden, -torch.inf))

    def bound():
        return rng.choice([None, rng.randint(0, 20), rng.randint(0, 300)])

    weighted_makers = {
        "scale": (1, lambda: rng.choice(scales)),
        "hide": (2, lambda: mask(rng, shape)),
        "bias": (2, bias),
        "causal": (2, lambda: True),
        "window": (1, lambda: (bound(), bound())),
        "align": (1, lambda: "top_left"),
        "softcap": (0.7, lambda: rng.choice([0.5, 5.0, 50.0])),
        "alibi_slopes": (0.7, lambda: torch.rand(rng.choice([(heads,), (batch, heads)])) / 8),
        "sink": (1, lambda: numbers(rng, (heads,), rng.choice([dtype, torch.float32]), 3.0)),
        "dropout_p": (2, lambda: rng.choice([0.01, 0.1, 0.1, 0.37, 0.5, 0.5, 1.0])),
    }
    rate = rng.choice([0.08, 0.18, 0.4])
    return {
        name: make()
        for name, (weight, make) in weighted_makers.items()
        if name not in without and chance(rng, weight * rate)
    }


def shrunk(sizes, most):
    """Halves the largest of `sizes` until their product is at most `most`, or 1."""
    sizes = list(sizes)
    while math.prod(sizes) > max(most, 1):
        sizes[sizes.index(max(sizes))] //= 2
    return sizes


def softmax_case(rng):
    """The incoming gradient, and the arguments."""
    keys = round(2 ** rng.uniform(0, rng.choice([7, 11, 14, 17.5])))
    if chance(rng, 0.4):
        keys += -keys % 16
    leading = [rng.randint(1, 4) for _ in range(rng.randint(0, 4))]
    if leading and chance(rng, 0.4):
        leading[-1] = rng.randint(5, 200)
    shape = (*shrunk(leading, MOST_SCORES // keys), keys)
    dtype = rng.choice([*HALF_TYPES, torch.float32, *ALL_TYPES])
    options = score_options(rng, shape, dtype, [0.125, 0.3, 2.0, 0.0, -0.7])
    if dtype in HALF_TYPES and chance(rng, 0.15):
        options["dtype"] = torch.float32
    grad = numbers(rng, shape, options.get("dtype", dtype), 3.0)
    return grad, {"x": numbers(rng, shape, dtype, 3.0), **options}


def _length(rng, most):
    near_an_edge = 16 * rng.randint(1, max(most // 16, 1)) + rng.choice([-1, 0, 0, 1])
    return rng.choice([rng.randint(1, most), min(near_an_edge, most)])


def _attention_sizes(rng, least_batch=1):
    """Of the scores; then the key heads, the head size and the value size."""
    counts = [rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 1, 2, 3, 4, 8])]
    sizes = rng.choice([*TUNED_SIZES, LARGEST_SIZES])
    if chance(rng, 0.4):
        sizes = [round(2 ** rng.uniform(0, 9)) for _ in range(2)]
    kind = rng.choice(["square", "square", "any", "any", "any", "short", "decode", "crowd", "tall"])
    most_queries, most_keys = {
        "short": (70, 70),
        "decode": (8, 2500),
        "crowd": (9, 9),
        "tall": (1200, 100),
    }.get(kind, (340, 520))
    queries = _length(rng, most_queries)
    keys = queries if kind == "square" else _length(rng, most_keys)
    if kind == "crowd":  # more tiles than a GPU has blocks for
        counts[:2] = rng.randint(20, 60), rng.randint(4, 9)
    planes = min(
        MOST_SCORES // (queries * keys), MOST_TOKEN_NUMBERS // (max(queries, keys) * max(sizes))
    )
    batch, key_heads, group = shrunk(counts, max(planes // least_batch, 2))
    return (max(batch, least_batch), key_heads * group, queries, keys), key_heads, *sizes


def _packed_side(rng, batch, longest, index_type):
    """Offsets, `seqused` or None, each sequence's tokens, and the number of tokens."""
    slots = [
        rng.choice([0, longest, longest + 3, *[_length(rng, longest)] * 5]) for _ in range(batch)
    ]
    starts = list(itertools.accumulate(slots, initial=rng.choice([0, 0, 3])))
    used = [rng.randint(0, longest + 5) for _ in slots] if chance(rng, 0.3) else None
    spans = [
        slice(start, start + min(slot, longest, most))
        for start, slot, most in zip(starts, slots, used or slots, strict=False)
    ]
    offsets, used = (n and torch.tensor(n, dtype=index_type) for n in (starts, used))
    return offsets, used, spans, starts[-1] + rng.choice([0, 0, 2])


def unused_tokens(spans, count):
    unused = torch.ones(count, dtype=torch.bool)
    for span in spans:
        unused[span] = False
    return unused


def _attention_options(rng, shape, dtype, without=()):
    return score_options(rng, shape, dtype, [0.2, 0.01, 0.0, -0.1], without)


def _attention_type(rng):
    return rng.choice([*HALF_TYPES * 3, torch.float32, *ALL_TYPES])


def dense_case(rng):
    """The incoming gradients, q, k and v, and the score options."""
    shape, key_heads, size, value_size = _attention_sizes(rng)
    batch, heads, queries, keys = shape
    dtype = _attention_type(rng)
    grads = [numbers(rng, (batch, queries, heads, value_size), dtype)]
    if chance(rng, 0.25):
        grads.append(_lse_gradient(rng, shape[:3], dtype))
    tokens = {
        "q": numbers(rng, (batch, queries, heads, size), dtype),
        "k": numbers(rng, (batch, keys, key_heads, size), dtype),
        "v": numbers(rng, (batch, keys, key_heads, value_size), dtype),
    }
    return grads, tokens, _attention_options(rng, shape, dtype)


def _lse_gradient(rng, shape, dtype):
    """Of `lse`'s type, with values that plain PyTorch's `lse` in `dtype` can take too."""
    values = randn(*shape, device="cpu", dtype=dtype, spread=1.0)
    return laid_out(rng, values.to(torch.promote_types(dtype, torch.float32)))


def ragged_case(rng):
    """As `dense_case`; then the packing's arguments, and each sequence's queries and keys."""
    shape, key_heads, size, value_size = _attention_sizes(rng, least_batch=rng.randint(1, 3))
    batch, heads = shape[:2]
    dtype, index_type = _attention_type(rng), rng.choice([torch.int32, torch.int64])
    packing, spans, totals = {}, {}, {}
    for side, longest in zip("qk", shape[2:], strict=True):
        offsets, used, spans[side], totals[side] = _packed_side(rng, batch, longest, index_type)
        packing |= {
            f"cu_seqlens_{side}": offsets,
            f"seqused_{side}": used,
            f"max_seqlen_{side}": longest,
        }

    def packed(side, *features):
        tensor = numbers(rng, (totals[side], *features), dtype, may_expand=False)
        tensor[unused_tokens(spans[side], totals[side])] = torch.nan
        return tensor

    grads = [packed("q", heads, value_size)]
    if chance(rng, 0.25):
        grads.append(_lse_gradient(rng, (heads, totals["q"]), dtype))
    tokens = {
        "q": packed("q", heads, size),
        "k": packed("k", key_heads, size),
        "v": packed("k", key_heads, value_size),
    }
    return grads, tokens, _attention_options(rng, shape, dtype, ("hide", "bias")), packing, spans
