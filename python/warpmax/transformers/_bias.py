"""A position bias in the layout that the kernels read fastest."""

import torch
from torch import Tensor

_ROW_BYTES = 16


def kernel_bias(bias: Tensor, q: Tensor) -> Tensor:
    """T5 gives all its layers one permuted bias. In training they share one copy of it too."""
    device = q.device.type
    dtype = q.dtype
    if dtype != torch.float64 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    # A leaf may outlive the step, and a copy kept on it would tie the next step to this graph.
    if torch.compiler.is_compiling() or bias.grad_fn is None or not torch.is_grad_enabled():
        return _laid_out(bias, dtype)

    state = (bias._version, dtype)
    kept_state, copy = getattr(bias, "_warpmax_copy", (None, bias))
    if kept_state != state:
        copy = _laid_out(bias, dtype)
        if copy is not bias:
            vars(bias)["_warpmax_copy"] = state, copy
    return copy


def _laid_out(bias: Tensor, dtype: torch.dtype) -> Tensor:
    keys = bias.shape[-1]
    padding = -keys % (_ROW_BYTES // dtype.itemsize) if keys > 1 else 0
    # `to` alone would keep a permuted tensor of the right type as it is.
    bias = bias.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return torch.nn.functional.pad(bias, (0, padding))[..., :keys] if padding else bias
