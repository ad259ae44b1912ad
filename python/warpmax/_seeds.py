"""Dropout's seeds."""

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from . import _arguments

_SEEDS = 2**63 - 1
# Odd, so that no two parts share a seed, and not the step that the kernels take between heads.
_PART_STEP = 0x5851F42D4C957F2D
_functorch_active = torch._C._are_functorch_transforms_active


def draw_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that the op is pure and each CUDA graph replay draws anew."""
    is_compiled = _arguments.is_compiled()
    if is_compiled and _functorch_active() and functorch_config.activation_memory_budget < 1:
        raise NotImplementedError(
            "dropout under torch.func needs an activation_memory_budget of 1; with less, the "
            "compiler may draw another mask for the backward pass"
        )
    if not is_compiled or _functorch_active():
        return torch.randint(_SEEDS, (), device=device)
    # To save memory, the compiler may run an op again in the backward pass. It restores the
    # generator for that only if the draw is checkpointed, and Inductor's randint loses that mark.
    return checkpoint(_draw_past_inductor, device, use_reentrant=False)


def _draw_past_inductor(device: torch.device) -> Tensor:
    return torch.ops.aten.random.to(torch.empty((), dtype=torch.int64, device=device), _SEEDS)


def seed_of_part(seed: Tensor, index: int) -> Tensor:
    """For a call that is run in parts, each of which numbers its scores from 0."""
    return seed ^ (index * _PART_STEP % 2**63)
