"""Real `megatron-core` models with the local layer spec, in one process. The tests use them too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, distributed
from torch._C._distributed_c10d import HashStore


@contextlib.contextmanager
def one_rank(device: str) -> Iterator[None]:
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def build(kind: str, vocabulary: int, length: int, dtype: torch.dtype, **settings: Any) -> Any:
    """A "gpt" or a "bert" on the GPU, with the same weights at every call."""
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = TransformerConfig(
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **settings,
    )
    if kind == "gpt":
        model = GPTModel(config, get_gpt_layer_local_spec(), vocabulary, length)
    else:
        model = BertModel(
            config, 0, bert_layer_local_spec, vocabulary, length, add_binary_head=False
        )
    return model.to("cuda", dtype)


def causal_mask(batch: int, length: int, device: str) -> Tensor:
    """As Megatron's data loader passes it: True = hidden."""
    return torch.ones(batch, 1, length, length, dtype=torch.bool, device=device).triu(1)


def gpt_loss(model: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    losses = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return losses.float().mean()
