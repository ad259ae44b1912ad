"""The training step that every model's benchmark times."""

from collections.abc import Callable

import torch
from torch import Tensor


def adamw_step(model: torch.nn.Module, find_loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The step returns its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        loss = find_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
