"""Real `megatron-core` models with the local layer spec. The tests use them too."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor, distributed
from torch._C._distributed_c10d import HashStore

import warpmax.megatron
from benchmarks.training.optimizer_steps import adamw_step


@contextlib.contextmanager
def one_rank(device: str) -> Iterator[None]:
    if parallel_state.is_initialized():  # for a model beside another
        yield
        return
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    try:
        with model_parallel(device):
            yield
    finally:
        distributed.destroy_process_group()


@contextlib.contextmanager
def model_parallel(device: str, **sizes: int) -> Iterator[None]:
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **sizes)
    try:
        with contextlib.nullcontext() if device == "cuda" else _without_a_gpu():
            yield
    finally:
        parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def _without_a_gpu() -> Iterator[None]:
    """Megatron's own layers ask for the current GPU and its generator, whatever their input."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    with (
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch.object(tracker, "fork", return_value=contextlib.nullcontext()),
    ):
        yield


def build(
    kind: str,
    vocabulary: int,
    length: int,
    dtype: torch.dtype,
    device: str = "cuda",
    core_attention: type[torch.nn.Module] = DotProductAttention,
    **settings: Any,
) -> Any:
    """A "gpt", an "mla" GPT or a "bert", with the same weights at every call."""
    torch.manual_seed(0)
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = (MLATransformerConfig if kind == "mla" else TransformerConfig)(
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_cpu_initialization=device == "cpu",
        **{"hidden_dropout": 0.0, "attention_dropout": 0.0, **settings},
    )
    if kind == "bert":
        spec = copy.deepcopy(bert_layer_local_spec)
    else:
        spec = get_gpt_layer_local_spec(multi_latent_attention=kind == "mla")
    spec.submodules.self_attention.submodules.core_attention = core_attention
    if kind == "bert":
        model = BertModel(config, 0, spec, vocabulary, length, add_binary_head=False)
    else:
        model = GPTModel(config, spec, vocabulary, length)
    return model.to(device, dtype)


def causal_mask(batch: int, length: int, device: str) -> Tensor:
    """As Megatron's data loader passes it: True = hidden."""
    return torch.ones(batch, 1, length, length, dtype=torch.bool, device=device).triu(1)


def gpt_loss(model: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    losses = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return losses.float().mean()


class CausalSdpa(torch.nn.Module):
    """PyTorch's attention in the `core_attention` slot of a plain GPT."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.dropout_p = config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: None, **_: Any) -> Tensor:
        q, k, v = (t.permute(1, 2, 0, 3) for t in (query, key, value))
        tracker = tensor_parallel.get_cuda_rng_tracker()
        with tracker.fork() if self.dropout_p else contextlib.nullcontext():
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=self.dropout_p, is_causal=True
            )
        return out.permute(2, 0, 1, 3).contiguous().flatten(2)


CORE_ATTENTIONS = {
    "warpmax": warpmax.megatron.DotProductAttention,
    "sdpa": CausalSdpa,
    "eager": DotProductAttention,
}


@contextlib.contextmanager
def gpt_training_step(
    attention: str,
    device: str,
    *,
    tiny: bool = False,
    fused_loss: bool = False,
    dropout: float = 0.1,
) -> Iterator[tuple[Callable[[], Tensor], int]]:
    """Yields a bf16 training step, which returns its loss, and how many tokens it takes.

    The model is Megatron's GPT of 345M parameters with its default dropout, on 4 x 2048 tokens.
    `attention` is a key of `CORE_ATTENTIONS`.
    """
    layers, width, heads, vocabulary, batch, length = (
        (2, 64, 4, 128, 2, 32) if tiny else (24, 1024, 16, 50304, 4, 2048)
    )
    with one_rank(device):
        model = build(
            "gpt",
            vocabulary,
            length,
            torch.bfloat16,
            device,
            CORE_ATTENTIONS[attention],
            num_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            hidden_dropout=dropout,
            attention_dropout=dropout,
            masked_softmax_fusion=False,  # or the stock class would run warpmax's softmax
        )
        if fused_loss:
            warpmax.megatron.fuse_loss(model)
        tokens = torch.randint(vocabulary, (batch, length), device=device)
        mask = causal_mask(1, length, device) if attention == "eager" else None
        yield adamw_step(model, lambda: gpt_loss(model, tokens, mask)), tokens.numel()
