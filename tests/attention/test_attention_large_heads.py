"""Head and value sizes over 256, which have small tiles and take two forward passes on a GPU."""

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, random_mask
from attention_accuracy import check_attention, make_qkv
from attention_cases import each_gpu_kernel, every_option
from attention_gradient_accuracy import check_gradients
from ragged_accuracy import check_varlen, check_varlen_gradients


def check_both_passes(qkv, **options):
    check_attention(*qkv, **options)
    check_gradients(*qkv, **options)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(512, 512), (320, 128), (64, 264), (257, 509)])
def test_sizes(backend, dtype, size, value_size):
    qkv = make_qkv(backend, dtype, 1, 140, 170, 4, 2, size, value_size)
    check_both_passes(qkv)
    options = every_option(backend, dtype, 1, 4, 140, 170)
    check_attention(*qkv, probs=True, **options)
    check_gradients(*qkv, through_lse=True, **options)


@pytest.mark.parametrize("length", [2, 15, 17, 33, 63, 65, 129])
def test_lengths_around_tile_edges(backend, length):
    for queries, keys in ((length, 50), (50, length)):
        qkv = make_qkv(backend, torch.bfloat16, 1, queries, keys, size=512)
        check_both_passes(qkv, causal=True)
        check_both_passes(qkv, hide=random_mask(queries, keys, device=backend))


@each_gpu_kernel
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 5000, 8, 2), (1, 3000, 77, 1, 1), (12, 700, 700, 8, 2)])
def test_split_and_crowded_calls(backend, dtype, shape):
    qkv = make_qkv(backend, dtype, *shape, size=512)
    check_both_passes(qkv, causal=True)
    check_both_passes(qkv, hide=torch.arange(shape[2], device=backend) // 100 % 3 == 1)


def test_ragged_batches(backend):
    check_varlen(backend, torch.bfloat16, [1, 1, 0, 2], [2000, 0, 5, 70], size=512)
    check_varlen_gradients(backend, torch.bfloat16, [150, 0, 3, 70], [150, 5, 0, 90], size=512)
