"""Options that the tests of attention and of its gradients share."""

import torch
from accuracy import ALL_TYPES, HALF_TYPES, randn, random_mask
from attention_accuracy import make_qkv
from hypothesis import strategies as st

# For scores of shape [2, 3, 300, 272].
OPTIONS = {
    "zero scale": lambda **_: {"scale": 0.0},
    "negative scale": lambda **_: {"scale": -0.3, "causal": True},
    "large scale": lambda **_: {"scale": 9.0},
    "softcap": lambda **_: {"softcap": 1.5},
    "huge softcap": lambda **_: {"softcap": 1e9},
    "top left": lambda **_: {"causal": True, "align": "top_left"},
    "left window": lambda **_: {"window": (37, None)},
    "narrow window": lambda **_: {"window": (0, 0)},
    "both windows": lambda **_: {"window": (150, 20), "align": "top_left"},
    "slopes": lambda device, **_: {"alibi_slopes": torch.rand(3, device=device) / 9},
    "batch slopes": lambda device, **_: {"alibi_slopes": torch.rand(2, 3, device=device) / 9},
    "sink": lambda device, **_: {"sink": randn(3, device=device), "causal": True},
    "fp32 bias": lambda device, **_: {"bias": randn(3, 300, 272, device=device)},
    "transposed bias": lambda **t: {"bias": randn(272, 300, 3, **t).permute(2, 1, 0)},
    "misaligned bias": lambda **t: {"bias": randn(300, 273, **t)[:, 1:]},
    "byte mask": lambda device, **_: {
        "hide": torch.randint(4, (300, 272), device=device).mul(64).to(torch.uint8)
    },
    "transposed mask": lambda device, **_: {"hide": random_mask(272, 300, device=device).T},
    "misaligned mask": lambda device, **_: {"hide": random_mask(300, 275, device=device)[:, 3:]},
    "dropout": lambda **_: {"dropout_p": 0.37},
    "causal dropout": lambda **_: {"dropout_p": 0.01, "causal": True},
}


def every_option(device, dtype, batch, heads, queries, keys):
    return {
        "scale": 0.2,
        "softcap": 5.0,
        "bias": randn(1, heads, queries, keys, device=device, dtype=dtype),
        "alibi_slopes": torch.rand(batch, heads, device=device) / 20,
        "hide": random_mask(batch, 1, queries, keys, device=device),
        "causal": True,
        "window": (200, None),
        "sink": randn(heads, device=device),
        "dropout_p": 0.1,
    }


def option_mixes(draw, device):
    """Hypothesis's choice of q, k and v, and of options for them."""
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from([*HALF_TYPES, *ALL_TYPES]))
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    lengths = st.integers(1, 400) | st.integers(1, 25).map(lambda n: 16 * n)
    queries, keys, heads = draw(lengths), draw(lengths), key_heads * group
    sizes = st.integers(1, 256) | st.sampled_from([64, 128])
    qkv = make_qkv(device, dtype, batch, queries, keys, heads, key_heads, draw(sizes), draw(sizes))
    if draw(st.booleans()):
        order = [*draw(st.permutations(range(3))), 3]
        qkv = [t.permute(order).contiguous().movedim((0, 1, 2, 3), order) for t in qkv]

    options = every_option(device, dtype, batch, heads, queries, keys)
    bound = st.none() | st.integers(0, 300)
    options["window"] = draw(bound), draw(bound)
    options["align"] = "top_left"
    options["scale"] = draw(st.sampled_from([0.2, -0.1, 0.01]))
    chosen = draw(st.sets(st.sampled_from(list(options))))
    return qkv, {name: options[name] for name in sorted(chosen)}
