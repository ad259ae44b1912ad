"""Attention over a sequence that is split among the ranks of a `torch.distributed` group."""

from ._attention import attention

__all__ = ["attention"]
