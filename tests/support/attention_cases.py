"""Options that the tests of attention and of its gradients share."""

import pytest
import torch
from accuracy import randn, random_mask

# Narrows the `backend` fixture.
each_gpu_kernel = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=pytest.mark.cuda) for name in ("sm90", "sm80")],
    indirect=True,
)

# For scores of shape [2, 3, 300, 272].
OPTIONS = {
    "zero scale": lambda **_: {"scale": 0.0},
    "negative scale": lambda **_: {"scale": -0.3, "causal": True},
    "large scale": lambda **_: {"scale": 9.0},
    "softcap": lambda **_: {"softcap": 1.5},
    "softcap that some tiles are far below": lambda **_: {"softcap": 6.0},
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
