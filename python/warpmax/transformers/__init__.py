"""warpmax as the attention and the loss of Hugging Face transformers."""

import contextlib
from collections.abc import Iterator

from torch import nn

__all__ = ["fuse_loss", "register"]


@contextlib.contextmanager
def _importing_transformers() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            "warpmax.transformers needs transformers 5.17 or later: "
            "pip install 'transformers>=5.17'"
        ) from error


def register() -> None:
    """Makes `attn_implementation="warpmax"` work. Calling it again changes nothing.

    Example:
        >>> from transformers import AutoModel, GPT2Config
        >>> warpmax.transformers.register()
        >>> config = GPT2Config(n_layer=1, n_embd=32, n_head=2)
        >>> model = AutoModel.from_config(config, attn_implementation="warpmax")
        >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """
    with _importing_transformers():
        from transformers import AttentionInterface, AttentionMaskInterface

        from . import _batching_hook, _model_hook
        from ._forward import attention_forward
        from ._make_mask import make_mask

    AttentionInterface.register("warpmax", attention_forward)
    # Without a mask function, transformers drops the padding and says nothing.
    AttentionMaskInterface.register("warpmax", make_mask)
    _model_hook.install()
    _batching_hook.install()


def fuse_loss(model: nn.Module) -> None:
    """Replaces the model's causal or masked language-model loss by `warpmax.cross_entropy`.

    The model may be wrapped, as by PEFT or DDP. The logits that it returns stay as they were.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2))
        >>> warpmax.transformers.fuse_loss(model)
        >>> tokens = torch.tensor([[1, 2, 3]])
        >>> model(tokens, labels=tokens).loss.shape
        torch.Size([])
    """
    with _importing_transformers():
        from ._loss import fuse

    fuse(model)
