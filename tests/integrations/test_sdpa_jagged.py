"""Jagged nested tensors in `warpmax.scaled_dot_product_attention`, against PyTorch's."""

import itertools

import pytest
import torch
from attention_accuracy import assert_attention, make_qkv
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpmax

ours = warpmax.scaled_dot_product_attention
QUERIES, KEYS = [5, 0, 1, 9], [7, 3, 4, 2]


def pytorchs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


class Packed:
    """A buffer of `[tokens, heads, size]`, with `gap` tokens of NaN before each sequence."""

    def __init__(self, device, lengths, heads=4, size=8, gap=0):
        ends = list(itertools.accumulate(length + gap for length in lengths))
        self.spans = [slice(end - n, end) for end, n in zip(ends, lengths, strict=True)]
        self.offsets = torch.tensor([*(s.start for s in self.spans), ends[-1]], device=device)
        self.lengths = torch.tensor(lengths, device=device) if gap else None
        self.buffer = torch.full((ends[-1], heads, size), torch.nan, device=device).double()
        for span in self.spans:
            self.buffer[span].normal_()
        self.buffer.requires_grad_()

    def nested(self, **cached):
        nested = nested_tensor_from_jagged(self.buffer, self.offsets, self.lengths, **cached)
        return nested.transpose(1, 2)

    def sequences(self):
        return [self.buffer[span].transpose(0, 1) for span in self.spans]


def our_buffer(query, key, value, **options):
    out = ours(query, key, value, **options)
    assert out.shape[2] == query.shape[2]
    return out.values()


def assert_like_each_sequence(q, k, v, function=our_buffer, **options):
    out = function(q.nested(), k.nested(), v.nested(), **options)
    got = [out[:, span] for span in q.spans]
    each = zip(q.sequences(), k.sequences(), v.sequences(), strict=True)
    want = [pytorchs(*qkv, **options) for qkv in each]
    torch.testing.assert_close(got, want)
    leaves, grads = [t.buffer for t in (q, k, v)], [torch.randn_like(t) for t in want]
    torch.testing.assert_close(*(torch.autograd.grad(o, leaves, grads) for o in (got, want)))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.7}], ids=str)
@pytest.mark.parametrize("gaps", [(0, 0, 0), (2, 3, 3), (0, 1, 4), (1, 0, 2), (0, 2, 0)], ids=str)
def test_each_sequence_attends_alone(device, gaps, options, attention_calls):
    q, k = Packed(device, QUERIES, gap=gaps[0]), Packed(device, KEYS, gap=gaps[1])
    assert_like_each_sequence(q, k, Packed(device, KEYS, size=6, gap=gaps[2]), **options)
    assert len(attention_calls) == 1


@pytest.mark.parametrize(
    ("heads", "enable_gqa"),
    [((4, 2, 2), True), ((6, 2, 3), True), ((4, 1, 1), False), ((1, 4, 1), False)],
)
def test_heads(device, heads, enable_gqa):
    qkv = (Packed(device, *each) for each in zip((QUERIES, KEYS, KEYS), heads, strict=True))
    assert_like_each_sequence(*qkv, enable_gqa=enable_gqa)


def test_a_layer_is_like_pytorchs(device):
    projection = torch.nn.Linear(16, 48, device=device)
    rows = [torch.randn(length, 16, device=device) for length in KEYS]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)

    def results(attend):
        qkv = (t.contiguous().unflatten(-1, (2, 8)) for t in projection(x).chunk(3, -1))
        y = (x + attend(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2).flatten(-2)).values()
        grad_x, grad_weight = torch.autograd.grad(y.square().sum(), (x, projection.weight))
        return y, grad_x.values(), grad_weight

    torch.testing.assert_close(results(ours), results(pytorchs), atol=1e-4, rtol=1e-4)


def test_narrowed_keys_are_read_in_place(device, attention_calls):
    q, cache = Packed(device, [1, 2]), torch.randn(2, 9, 4, 8, device=device).double()
    starts, lengths = torch.tensor([[1, 0], [3, 6]], device=device)
    key = torch.nested.narrow(cache, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)
    got = ours(q.nested(), key, key).unbind()
    keys = cache[0, 1:4].transpose(0, 1), cache[1, :6].transpose(0, 1)
    want = [pytorchs(query, k, k) for query, k in zip(q.sequences(), keys, strict=True)]
    torch.testing.assert_close(list(got), want)
    (call,) = attention_calls
    assert call.k.data_ptr() == call.v.data_ptr() == cache.data_ptr()
    assert call.max_seqlen_k == 6


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)], ids=str)
def test_a_ragged_batch_dimension(device, shape):
    buffers = torch.randn(3, 7, *shape, device=device).double().requires_grad_()
    offsets = torch.tensor([0, 3, 7], device=device)
    qkv = [nested_tensor_from_jagged(buffer, offsets) for buffer in buffers]
    got, want = (attend(*qkv, is_causal=True) for attend in (ours, pytorchs))
    assert got.shape == want.shape
    torch.testing.assert_close(got.values(), want.values())
    losses = (out.values().square().sum() for out in (got, want))
    torch.testing.assert_close(*(torch.autograd.grad(loss, buffers) for loss in losses))


def test_autocast(backend):
    q, k, v = make_qkv(backend, torch.bfloat16, 1, 200, 200)
    offsets = torch.tensor([0, 130, 200], device=backend)
    qkv = [nested_tensor_from_jagged(t[0].float(), offsets).transpose(1, 2) for t in (q, k, v)]
    with torch.autocast(backend, torch.bfloat16):
        out = ours(*qkv, is_causal=True).transpose(1, 2).values()
    for span in (slice(130), slice(130, None)):
        own = (t[:, span] for t in (q, k, v))
        assert_attention((out[None, span], None, None), *own, causal=True)


def test_dropout(device):
    x = Packed(device, KEYS)
    torch.manual_seed(1)
    want = warpmax.attention_varlen(*[x.buffer] * 3, x.offsets, x.offsets, 7, 7, dropout_p=0.5)
    torch.manual_seed(1)
    out = ours(*[x.nested(max_seqlen=7)] * 3, dropout_p=0.5)
    assert torch.equal(out.transpose(1, 2).values(), want)


@pytest.mark.parametrize("cached", [{}, {"min_seqlen": 2, "max_seqlen": 7}], ids=str)
def test_no_value_is_read_on_the_host(cached):
    """Meta tensors have none."""
    q, k, v = (Packed("meta", KEYS, gap=gap) for gap in (0, 1, 2))
    out = ours(*(t.nested(**cached) for t in (q, k, v)))
    assert out._maybe_max_seqlen == cached.get("max_seqlen")
    assert torch.autograd.grad(out.values().sum(), v.buffer)[0].shape == v.buffer.shape


@pytest.mark.parametrize("gap", [0, 2])
def test_compiles_whole(device, gap):
    compiled = torch.compile(our_buffer, fullgraph=True, backend="aot_eager")
    q, k, v = (Packed(device, lengths, gap=gap) for lengths in (QUERIES, KEYS, KEYS))
    assert_like_each_sequence(q, k, v, compiled, is_causal=True)


def test_bad_input():
    x = Packed("cpu", KEYS).nested()
    with pytest.raises(TypeError, match="key got a dense tensor"):
        ours(x, torch.zeros(4, 4, 7, 8), x)
    with pytest.raises(TypeError, match="query got a dense tensor"):
        ours(torch.zeros(4, 4, 7, 8), x, x)
    with pytest.raises(TypeError, match="query got a nested tensor of strided layout"):
        ours(*[torch.nested.nested_tensor([torch.zeros(2, 3, 8)])] * 3)
    with pytest.raises(ValueError, match="attn_mask got a mask"):
        ours(x, x, x, torch.ones(7, 7, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"query got shape .* a nested one takes"):
        ours(*[x.transpose(1, 2).flatten(-2)] * 3)
    with pytest.raises(ValueError, match=r"value got shape .* ragged dimension of query"):
        ours(x, x, x.transpose(1, 2))
    with pytest.raises(ValueError, match=r"key got shape .* takes the batch"):
        ours(x, *[Packed("cpu", [7, 9]).nested()] * 2)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours(x, *[Packed("cpu", KEYS, heads=2).nested()] * 2)


@pytest.mark.parametrize("gap", [0, 1])
def test_values_must_be_as_long_as_keys(gap):
    x = Packed("cpu", KEYS).nested()
    with pytest.raises(RuntimeError, match="value got sequences of other lengths"):
        ours(x, x, Packed("cpu", KEYS[::-1], gap=gap).nested())


def test_overlapping_sequences_raise():
    q, buffer = Packed("cpu", [2, 3]), torch.randn(6, 4, 8).double()
    offsets, lengths = torch.tensor([0, 0, 6]), torch.tensor([4, 6])
    shared = nested_tensor_from_jagged(buffer, offsets, lengths).transpose(1, 2)
    with pytest.raises(RuntimeError, match="key got sequences that overlap"):
        ours(q.nested(), shared, shared)
