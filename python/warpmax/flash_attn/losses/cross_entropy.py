"""flash-attn's cross-entropy, as a module."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..._loss.tokens import reduced
from ..ops.triton.cross_entropy import cross_entropy_loss

__all__ = ["CrossEntropyLoss"]


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss`, reduced. With `return_z_loss` it returns `(loss, z_loss)`.

    Example:
        >>> CrossEntropyLoss()(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor(1.3863)
    """

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: ProcessGroup | None = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise NotImplementedError(
                f"reduction got {reduction!r}; it takes 'mean', 'sum' or 'none'"
            )
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        losses, z_losses = cross_entropy_loss(
            input,
            target,
            precomputed_lse,
            self.label_smoothing,
            self.logit_scale,
            self.lse_square_scale,
            self.ignore_index,
            self.inplace_backward,
            self.process_group,
        )
        tokens = {"target": target, "ignore_index": self.ignore_index}
        loss = reduced(losses, self.reduction, tokens)
        return (loss, reduced(z_losses, self.reduction, tokens)) if self.return_z_loss else loss
