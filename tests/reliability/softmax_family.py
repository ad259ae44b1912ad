"""Calls that reach the kernels of log_softmax, the losses, staged rows and the rarer variants.

`every_kernel.py` makes them small, and the soak large. Each takes `check(function, reference, grad,
arguments)`; `numbers(*shape, device, dtype)`; and `rows(keys)`, which says how many rows to make.
"""

import functools

import accuracy
import torch
from accuracy import HALF_TYPES
from dim_accuracy import plain_log_softmax
from loss_accuracy import plain_log_probs, plain_loss

import warpmax

# In vectors: each shape that these variants have in one warp, a block, a cluster, and a stream.
ROW_VECTORS = [8, 16, 32, 128, 192, 288, 2048, 65_544]
HELD_KEYS = [1, 2, 3, 8, 11, 14, 17, 21, 31]
# Keys and columns: several planes in a tile, part of a plane, unaligned, a cluster, and a stream.
COLUMNS = [(5, 7), (21, 1024), (40, 3), (150, 333), (2048, 128), (5001, 65)]
CLASSES = [10, 1000, 50_257]


def _plain_softmax(x, dim=-1, dtype=None, **options):
    factor = torch.ones((), device=x.device)
    return accuracy.plain_softmax(x.movedim(dim, -1), factor, **options).movedim(-1, dim)


def _types(dtype):
    return [dtype, torch.float32] if dtype in HALF_TYPES else [dtype]


def variant_calls(device, dtype, check, numbers, rows):
    for result_type in _types(dtype):
        for vectors in ROW_VECTORS if dtype != torch.float64 else [32]:
            keys = vectors * (8 if result_type in HALF_TYPES else 4)
            # With gaps, or the shortest rows would be staged.
            x = numbers(rows(keys), keys + 8, device=device, dtype=dtype)[:, :keys]
            grad = numbers(*x.shape, device=device, dtype=result_type)
            hide = numbers(keys, device=device, dtype=torch.float32) > 0.5
            call = {"x": x, "dtype": result_type}
            check(warpmax.log_softmax, plain_log_softmax, grad, call)
            for options in ({}, {"hide": hide}, {"softcap": 5.0}):
                check(warpmax.softmax, _plain_softmax, grad, call | options)


def staged_calls(device, dtype, check, numbers, rows):
    shapes = [(rows(keys) * 4, keys) for keys in HELD_KEYS]
    shapes += [(rows(keys * columns) // 4 + 1, keys, columns) for keys, columns in COLUMNS]
    for result_type in _types(dtype):
        for shape in shapes:
            x = numbers(*shape, device=device, dtype=dtype)
            grad = numbers(*shape, device=device, dtype=result_type)
            call = {"x": x, "dim": 1, "dtype": result_type}
            check(warpmax.softmax, _plain_softmax, grad, call)
            check(warpmax.log_softmax, plain_log_softmax, grad, call)
            if shape[1] > 4096:
                # This backward pass calls PyTorch's sum. Over long columns that do not fill its
                # blocks, that reads scratch memory which it never wrote, and initcheck reports it.
                call["x"], grad = x[..., :64], grad[..., :64]
            bias = numbers(*grad.shape[1:], device=device, dtype=torch.float32)
            ours, plain = (
                functools.partial(function, bias=bias, softcap=5.0)
                for function in (warpmax.log_softmax, plain_log_softmax)
            )
            check(ours, plain, grad, call)


def _log_probs(x, **options):
    return torch.stack(warpmax.log_probs(x, **options, return_entropy=True))


def _plain_log_probs(x, **options):
    return torch.stack(plain_log_probs(x, **options))


def _losses(x, **options):
    """Of a slice, whose gradient is aligned otherwise."""
    return warpmax.cross_entropy(x[:, 1:], **options, reduction="none")


def _plain_losses(x, **options):
    return plain_loss(x[:, 1:], **options, reduction="none")


def loss_calls(device, dtype, check, numbers, rows):
    work = torch.promote_types(dtype, torch.float32)
    for classes in CLASSES:
        for tokens in (3, rows(classes) * 4):
            x = numbers(tokens, classes, device=device, dtype=dtype)
            target = torch.randint(classes - 1, (tokens,))
            target[1::3] = -100
            grad = numbers(2, tokens, device=device, dtype=work)
            call = {"x": x, "target": target.to(device)}
            check(_log_probs, _plain_log_probs, grad, call | {"softcap": 5.0})
            weight = numbers(classes - 1, device=device, dtype=work).abs()
            for options in ({}, {"weight": weight}):
                check(_losses, _plain_losses, grad[0], call | options | {"label_smoothing": 0.1})


def _layer_loss(x, linear_weight, target):
    return warpmax.linear_cross_entropy(x, linear_weight, target, reduction="sum")[None]


def _plain_layer_loss(x, linear_weight, target):
    return plain_loss(x @ linear_weight.T, target, reduction="sum")[None]


def layer_calls(device, dtype, check, numbers, rows):
    x, weight = (numbers(size, 13, device=device, dtype=dtype) / 2 for size in (rows(999), 999))
    grad = numbers(1, device=device, dtype=torch.promote_types(dtype, torch.float32))
    call = {"x": x, "linear_weight": weight, "target": torch.randint(999, (len(x),)).to(device)}
    check(_layer_loss, _plain_layer_loss, grad, call)


def all_calls(device, dtype, check, numbers, rows):
    for calls in (variant_calls, staged_calls, loss_calls, layer_calls):
        calls(device, dtype, check, numbers, rows)
