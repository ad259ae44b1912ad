"""`torch.func` inside `torch.compile`. Dynamo cannot follow an autograd Function there, so these
calls go into its graph whole. Imported only while compiling, because Dynamo takes a second to load.
"""

from typing import Any

import torch

from . import _attention_autograd, _autograd


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def softmax(*inputs: Any) -> Any:
    return _autograd.TransformableSoftmax.apply(*inputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def softmax_backward(*inputs: Any) -> Any:
    return _autograd.TransformableBackward.apply(*inputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention(*inputs: Any) -> Any:
    return _attention_autograd.TransformableAttention.apply(*inputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention_backward(*inputs: Any) -> Any:
    return _attention_autograd.TransformableBackward.apply(*inputs)
