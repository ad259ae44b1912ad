"""Trains a small megatron-core GPT with warpmax in its `core_attention` slot.

python examples/megatron_gpt.py [--device cuda]
"""

import argparse

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import distributed
from torch._C._distributed_c10d import HashStore

import warpmax.megatron

VOCABULARY, BATCH, LENGTH = 128, 4, 64


def main(device: str) -> None:
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = warpmax.megatron.DotProductAttention

    torch.manual_seed(0)
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2, hidden_size=64, num_attention_heads=4, use_cpu_initialization=True
    )
    model = GPTModel(config, spec, VOCABULARY, LENGTH).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device)
    positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
    for step in range(10):
        # The layers' mask type is causal, so they need no mask.
        loss = model(tokens[:, :-1], positions, attention_mask=None, labels=tokens[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    main(device)
    parallel_state.destroy_model_parallel()
    distributed.destroy_process_group()
