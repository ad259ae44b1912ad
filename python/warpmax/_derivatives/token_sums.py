"""The derivatives of the sums behind the losses."""

import torch

from .._ops.extension import native
from .._ops.op import Results
from .._ops.options import Arguments
from .._ops.python_op import has_saved_tensor_hooks
from .._ops.token_sums import BACKWARD, BACKWARD_IN_PLACE, SUMS
from . import autograd
from .token_slopes import Rows


def _can_overwrite(logits: torch.Tensor, grads: Results) -> bool:
    if torch.compiler.is_compiling():
        return False
    is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, grads.values()))
    return not is_batched and bool(native.is_writable(logits))


class _OfSums:
    results = SUMS.results[1:]

    def keep(self, arguments: Arguments, results: Results) -> Arguments:
        # Under hooks, as in checkpointing, no version check guards another node that reads them.
        overwrites = arguments["overwrites"] and not has_saved_tensor_hooks()
        return arguments | {"max": results["max"], "overwrites": overwrites}

    def gradients(self, kept: Arguments, grads: Results, wanted: list[str]) -> Arguments:
        grads = {name: grads[name] for name in self.results if name in grads}
        if not grads:
            return {}
        call, logits = kept | grads, kept["logits"]
        if autograd.is_differentiated():
            return {"logits": Rows(call).gradient()}
        if kept["overwrites"] and _can_overwrite(logits, grads):
            BACKWARD_IN_PLACE.dispatch(call)
            return {"logits": logits.detach()}
        return {"logits": BACKWARD.dispatch(call)["grad_logits"]}

    def tangents(self, arguments: Arguments, results: Results, tangents: Arguments) -> Results:
        if "class_weight" in tangents:
            raise ValueError("weight has a tangent; as in PyTorch, the loss takes it as a constant")
        rows = Rows(self.keep(arguments, results))
        step = tangents["logits"].where((rows.logits != -torch.inf) & ~rows.ignored, 0)
        slopes = rows.slopes([name for name in self.results if name in results])
        return {name: (slope * step).sum(-1) for name, slope in slopes.items()}


autograd.register(SUMS, _OfSums())
