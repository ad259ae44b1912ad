"""flash-attn's cross-entropy, token by token."""

from torch import Tensor
from torch.distributed import ProcessGroup

from ...._arguments import unwrapped
from ...._loss.tokens import Tokens, check_plain, read_call
from ...._ops.op import Results
from ...._ops.options import Arguments

__all__ = ["cross_entropy_loss"]


class _WithKnownLse(Tokens):
    """Takes this rank's log-sum-exp from the caller, in the loss and in its gradient."""

    def own_sums(self, arguments: Arguments) -> Results:
        sums = super().own_sums(arguments)
        lse = self.call["lse"].detach().where(arguments["target"] != arguments["ignore_index"], 0)
        found = sums["weight_sum"]
        return sums | {"weight_sum": (lse - sums["max"]).exp() + (found - found.detach())}


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the z-loss within it, which has no gradient. Both are float32.

    As in flash-attn, `precomputed_lse` counts only with no scale and no smoothing, and a label that
    is no class adds nothing to the loss.

    Example:
        >>> cross_entropy_loss(torch.zeros(2, 4), torch.tensor([3, -100]))
        (tensor([1.3863, 0.0000]), tensor([0., 0.]))
    """
    check_plain(logits=logits, labels=labels)
    call = read_call(
        logits,
        labels if labels.is_floating_point() else labels.long(),
        ignore_index=unwrapped(ignore_index),
        scale=unwrapped(logit_scale),
        label_smoothing=unwrapped(label_smoothing),
        z_loss=unwrapped(lse_square_scale),
        inplace_backward=bool(inplace_backward),
        group=process_group,
    )
    if precomputed_lse is None or call["scale"] != 1 or call["label_smoothing"] != 0:
        tokens = Tokens(call, any_target=True)
    elif precomputed_lse.shape == labels.shape:
        tokens = _WithKnownLse(call | {"lse": precomputed_lse}, any_target=True)
    else:
        raise ValueError(
            f"precomputed_lse got shape {list(precomputed_lse.shape)}; it takes that of labels, "
            f"{list(labels.shape)}"
        )
    losses = tokens.losses(tokens.log_probs().where(tokens.has_class(), 0))
    return losses.float(), tokens.z_losses().detach().float()
