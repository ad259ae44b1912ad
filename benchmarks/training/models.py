"""The training steps that are timed: real shapes with random weights, in bf16 with AdamW."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import warpmax
from benchmarks.configs import QWEN3_0_6B
from benchmarks.training.optimizer_steps import adamw_step

IGNORED_LABEL = -100

# Runs a step and returns its loss; and how many tokens that takes, padding aside.
Step = tuple[Callable[[], Tensor], int]


class Task(NamedTuple):
    auto_class: Any
    config: Any
    inputs: dict[str, Any]
    tokens: int


def _config(kind: str, tiny: bool, **settings: Any) -> Any:
    if tiny:
        settings |= {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 128}
        settings |= {"num_attention_heads": 8, "bos_token_id": None, "eos_token_id": None}
    return transformers.AutoConfig.for_model(kind, **settings)


def _padding_mask(batch: int, length: int) -> Tensor:
    """Lengths spread evenly from a quarter of `length` to all of it."""
    return (torch.arange(length) < torch.linspace(length / 4, length, batch)[:, None]).long()


def _next_tokens(config: Any, shape: tuple[int, int]) -> Task:
    tokens = torch.randint(config.vocab_size, shape)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return Task(transformers.AutoModelForCausalLM, config, inputs, tokens.numel())


def _gpt2(tiny: bool) -> Task:
    return _next_tokens(_config("gpt2", tiny), (2, 32) if tiny else (16, 1024))


def _bert(tiny: bool) -> Task:
    config = _config("bert", tiny)
    keep = _padding_mask(*((2, 32) if tiny else (64, 512)))
    tokens = torch.randint(config.vocab_size, keep.shape)
    labels = tokens.where((keep == 1) & (torch.rand(keep.shape) < 0.15), IGNORED_LABEL)
    inputs = {"input_ids": tokens, "attention_mask": keep, "labels": labels}
    return Task(transformers.AutoModelForMaskedLM, config, inputs, int(keep.sum()))


def _t5(tiny: bool) -> Task:
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12}
    if tiny:
        sizes = {"d_ff": 64, "num_decoder_layers": 2}
    config = _config("t5", tiny, decoder_start_token_id=0, **sizes)
    batch, source, target = (2, 32, 8) if tiny else (16, 1024, 256)
    keep = _padding_mask(batch, source)
    tokens, labels = (torch.randint(config.vocab_size, (batch, n)) for n in (source, target))
    inputs = {"input_ids": tokens, "attention_mask": keep, "labels": labels, "use_cache": False}
    return Task(
        transformers.AutoModelForSeq2SeqLM, config, inputs, int(keep.sum()) + labels.numel()
    )


def _llama(tiny: bool) -> Task:
    config = _config(
        "llama",
        tiny,
        hidden_size=2048,
        intermediate_size=64 if tiny else 8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    lengths = [9, 3, 20] if tiny else [1210, 340, 2875, 96, 655, 1530, 210, 880, 396]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    tokens = torch.randint(config.vocab_size, positions.shape)
    labels = tokens.where(positions > 0, IGNORED_LABEL)
    inputs = {"input_ids": tokens, "position_ids": positions, "labels": labels, "use_cache": False}
    return Task(transformers.AutoModelForCausalLM, config, inputs, tokens.numel())


def _qwen3(tiny: bool) -> Task:
    sizes = {"intermediate_size": 64, "head_dim": 8} if tiny else {}
    config = _config("qwen3", tiny, **QWEN3_0_6B | sizes)
    return _next_tokens(config, (2, 32) if tiny else (8, 2048))


@contextlib.contextmanager
def _transformers_step(
    make_task: Callable[[bool], Task], attention: str, device: str, *, tiny: bool, fused_loss: bool
) -> Iterator[Step]:
    warpmax.transformers.register()
    torch.manual_seed(0)
    task = make_task(tiny)
    with torch.device(device):
        model = task.auto_class.from_config(
            task.config, attn_implementation=attention, dtype=torch.bfloat16
        )
    model.train()
    if fused_loss:
        warpmax.transformers.fuse_loss(model)
    inputs = {name: v.to(device) if isinstance(v, Tensor) else v for name, v in task.inputs.items()}
    yield adamw_step(model, lambda: model(**inputs).loss), task.tokens


def _megatron_step(
    attention: str, device: str, *, tiny: bool, fused_loss: bool
) -> contextlib.AbstractContextManager[Step]:
    from benchmarks.training import (
        megatron_models,  # slow to import, and only for Python 3.12 and later
    )

    return megatron_models.gpt_training_step(attention, device, tiny=tiny, fused_loss=fused_loss)


class Model(NamedTuple):
    label: str
    step: Callable[..., contextlib.AbstractContextManager[Step]]
    can_fuse_loss: bool = True  # not if its `forward` makes the loss itself


MODELS = {
    "gpt2": Model("GPT-2 124M, dropout, 16x1024", partial(_transformers_step, _gpt2)),
    "bert": Model(
        "BERT base, dropout, padded to 64x512",
        partial(_transformers_step, _bert),
        can_fuse_loss=False,
    ),
    "t5": Model(
        "T5 base, dropout, padded to 16x1024, 256 out",
        partial(_transformers_step, _t5),
        can_fuse_loss=False,
    ),
    "llama": Model("Llama 1B, 9 documents in 1x8192", partial(_transformers_step, _llama)),
    "qwen3": Model("Qwen3 0.6B, 8x2048", partial(_transformers_step, _qwen3)),
    "megatron": Model("Megatron GPT 345M, dropout, 4x2048", _megatron_step),
}
