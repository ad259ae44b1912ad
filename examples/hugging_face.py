"""Runs a small Llama on warpmax, with three documents packed in one row."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import warpmax

warpmax.transformers.register()

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
# `from_pretrained` takes the same argument.
model = AutoModelForCausalLM.from_config(config, attn_implementation="warpmax").to(device)

texts = [b"One line of code.", b"No padding.", b"No document sees another."]
documents = [torch.tensor([list(text)], device=device) for text in texts]
positions = torch.cat([torch.arange(len(text), device=device) for text in texts])[None]
# Positions that start again mark the documents.
packed = model(torch.cat(documents, 1), position_ids=positions).logits

model.set_attn_implementation("eager")
alone = torch.cat([model(document).logits for document in documents], 1)
print(f"Largest difference from each document alone: {(packed - alone).abs().max():.1e}")
