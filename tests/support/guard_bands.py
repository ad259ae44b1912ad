"""Runs a call on a device with guard bands around all that it allocates, from inputs on the CPU."""

import math

import torch
from accuracy import SEED
from torch.utils._python_dispatch import TorchDispatchMode

BAND_BYTES = 16384
POISON = 0xFF  # NaN in every floating type, so an unwritten result shows too
DIFFERENTIABLE = ("x", "q", "k", "v", "bias", "sink")

_ALLOCATIONS = (
    torch.ops.aten.empty.memory_format,
    torch.ops.aten.empty_strided.default,
    torch.ops.aten.new_empty.default,
)


def bytes_of(tensor):
    """Its whole storage, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _view(memory, like, offset):
    view = torch.empty(0, dtype=like.dtype, device=memory.device)
    return view.set_(memory.untyped_storage(), offset, like.shape, like.stride())


def moved(value, device):
    """A copy with the same strides, offset and gaps. What is not a tensor stays as it is."""
    if not torch.is_tensor(value):
        return value
    memory = bytes_of(value).to(device, copy=True, non_blocking=device != "cpu")
    return _view(memory, value, value.storage_offset())


class GuardBands(TorchDispatchMode):
    """Puts each tensor that one of warpmax's ops allocates between two bands of poison."""

    def __init__(self):
        super().__init__()
        self.bands = []
        self._in_op = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "warpmax":
            return self._look_inside(op, args, kwargs or {})
        result = op(*args, **kwargs or {})
        return self._guarded(result) if self._in_op and op in _ALLOCATIONS else result

    def _look_inside(self, op, args, kwargs):
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, args[0].device.type.upper()))
        self._in_op = True
        try:
            with self:
                return op.redispatch(keys, *args, **kwargs)
        finally:
            self._in_op = False

    def _guarded(self, like):
        size = math.prod(like.shape) * like.element_size()
        memory = torch.full((size + 2 * BAND_BYTES,), POISON, dtype=torch.uint8, device=like.device)
        self.bands += [memory[:BAND_BYTES], memory[-BAND_BYTES:]]
        return _view(memory, like, BAND_BYTES // like.element_size())

    def assert_intact(self, *results):
        guarded = {band.untyped_storage().data_ptr() for band in self.bands}
        assert all(t.untyped_storage().data_ptr() in guarded for t in results), "no band is there"
        assert (torch.cat(self.bands).cpu() == POISON).all(), "a guard band was written to"


def differentiate(function, grads, arguments):
    """The results of `function(**arguments)`, and its gradients by name."""
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    results = function(**{**arguments, **leaves})
    results = [results] if torch.is_tensor(results) else results
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=False)]
    found = torch.autograd.grad(results[: len(grads)], list(leaves.values()), grads)
    return [result.detach() for result in results], dict(zip(names, found, strict=True))


def run_guarded(function, device, grads, **arguments):
    """`differentiate` on `device`, which must keep to its results. They come back on the CPU."""
    there = {name: moved(value, device) for name, value in arguments.items()}
    grads_there = [moved(grad, device) for grad in grads]
    torch.manual_seed(SEED)
    with GuardBands() as guard:
        results, found = differentiate(function, grads_there, there)
    guard.assert_intact(*results, *(found[name] for name in "xqkv" if name in found))
    pairs = zip([*arguments.values(), *grads], [*there.values(), *grads_there], strict=True)
    for before, after in pairs:
        if torch.is_tensor(before):
            assert torch.equal(bytes_of(after).cpu(), bytes_of(before)), "an input was changed"
    return [result.cpu() for result in results], {name: t.cpu() for name, t in found.items()}
