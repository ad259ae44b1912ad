"""warpmax as an attention implementation of Hugging Face transformers."""

__all__ = ["register"]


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
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from . import _model_hook
        from ._forward import attention_forward
        from ._make_mask import make_mask
    except ImportError as error:
        raise ImportError(
            "warpmax.transformers needs transformers 5.17 or later: "
            "pip install 'transformers>=5.17'"
        ) from error

    AttentionInterface.register("warpmax", attention_forward)
    # Without a mask function, transformers drops the padding and says nothing.
    AttentionMaskInterface.register("warpmax", make_mask)
    _model_hook.install()
