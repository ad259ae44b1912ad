"""Seeded Hypothesis cases over shapes, strides, types and mixes of options."""

import torch
from accuracy import ALL_TYPES, HALF_TYPES, check_softmax, randn, random_mask
from hypothesis import given, settings
from hypothesis import strategies as st

KEYS = st.one_of(st.integers(1, 70), st.integers(71, 1200), st.integers(1201, 9000))
BOUND = st.none() | st.integers(0, 300)


def laid_out(draw, tensor):
    """The same values, in memory that is permuted, padded, stepped or offset. The gaps hold NaN."""
    if tensor.dim() == 0 or draw(st.booleans()):
        return tensor
    order = draw(st.just(list(range(tensor.dim()))) | st.permutations(range(tensor.dim())))
    permuted = tensor.permute(order)
    start, step, pad = draw(
        st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 2]), st.integers(0, 9))
    )
    end = start + permuted.shape[-1] * step
    gap = torch.nan if tensor.is_floating_point() else 1
    view = permuted.new_full((*permuted.shape[:-1], end + pad), gap)[..., start:end:step]
    return view.copy_(permuted).permute([order.index(dim) for dim in range(tensor.dim())])


def broadcast_shape(draw, shape):
    sizes = [size if draw(st.booleans()) else 1 for size in shape[:-1]]
    sizes.append(shape[-1] if draw(st.integers(0, 7)) else 1)
    return sizes[draw(st.integers(0, len(shape) - 1)) :]


@st.composite
def cases(draw, device):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = (*draw(st.lists(st.integers(1, 4), max_size=4)), draw(KEYS))
    dtype = draw(st.sampled_from(ALL_TYPES))
    batch, heads = (1, 1, 1, *shape)[-4:-2]

    def hide():
        mask = random_mask(*broadcast_shape(draw, shape), device=device)
        return laid_out(draw, mask.to(draw(st.sampled_from([torch.bool, torch.uint8]))))

    def bias():
        bias_type = draw(st.sampled_from([dtype, torch.float32]))
        values = randn(*broadcast_shape(draw, shape), device=device, dtype=bias_type)
        minus_infinity = random_mask(*values.shape, device=device, share=0.05)
        return laid_out(draw, values.masked_fill(minus_infinity, -torch.inf))

    def slopes():
        return torch.rand(draw(st.sampled_from([(heads,), (batch, heads)])), device=device) / 8

    makers = {
        "scale": lambda: draw(st.sampled_from([0.125, 0.3, 2.0, 0.0, -0.7])),
        "hide": hide,
        "bias": bias,
        "causal": lambda: True,
        "window": lambda: draw(st.tuples(BOUND, BOUND)),
        "align": lambda: "top_left",
        "softcap": lambda: draw(st.sampled_from([0.5, 5.0, 50.0])),
        "alibi_slopes": slopes,
        "sink": lambda: randn(
            heads, device=device, dtype=draw(st.sampled_from([dtype, torch.float32]))
        ),
        "dropout_p": lambda: draw(st.sampled_from([0.1, 0.5, 1.0])),
        "dtype": lambda: torch.float32 if dtype in HALF_TYPES else dtype,
    }
    options = {
        name: makers[name]() for name in sorted(draw(st.sets(st.sampled_from(list(makers)))))
    }
    x = laid_out(draw, randn(*shape, device=device, dtype=dtype))
    grad = laid_out(draw, randn(*shape, device=device, dtype=options.get("dtype", dtype)))
    return x, grad, options


@settings(max_examples=500)
@given(data=st.data())
def test_random_case(device, data):
    x, grad, options = data.draw(cases(device))
    inputs = [x, grad, *filter(torch.is_tensor, options.values())]
    before = [tensor.clone() for tensor in inputs]
    check_softmax(x, grad=grad, **options)
    assert all(map(torch.equal, inputs, before))
