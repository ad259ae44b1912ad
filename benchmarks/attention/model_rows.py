"""The shapes and options of attention in real models."""

from torch import float32

from benchmarks.attention.cells import Cell

# Mode, batch, queries, keys, heads, key heads, size and value size.
ROWS = {
    "ViT": Cell("full", 256, 197, 197, 12, 12, 64),
    "DiT-XL": Cell("full", 64, 256, 256, 16, 16, 72),
    "Whisper": Cell("full", 16, 1500, 1500, 20, 20, 64),
    "Flux": Cell("full", 1, 4608, 4608, 24, 24, 128),
    "UNet": Cell("full", 8, 4096, 4096, 8, 8, 40),
    "UNet, deep": Cell("full", 32, 256, 256, 8, 8, 160),
    "UNet, text": Cell("full", 8, 4096, 77, 8, 8, 40),
    "Video, text": Cell("full", 1, 32760, 512, 12, 12, 128),
    "Perceiver": Cell("full", 8, 64, 32768, 8, 8, 64),
    "MiniLM": Cell("key padding", 512, 128, 128, 12, 12, 32),
    "Narrow": Cell("full", 4, 4096, 4096, 16, 16, 32),
    "Narrower": Cell("full", 4, 4096, 4096, 16, 16, 16),
    "Tiny": Cell("full", 8192, 16, 16, 8, 8, 64),
    "Tiny, causal": Cell("causal", 4096, 32, 32, 8, 8, 32),
    "Swin": Cell("bias", 4096, 49, 49, 4, 4, 32),
    "AlphaFold": Cell("bias, key padding", 384, 384, 384, 4, 4, 32),
    "BEiT": Cell("bias", 128, 197, 197, 12, 12, 64),
    "fp32 bias": Cell("fp32 bias", 8, 2048, 2048, 16, 16, 64),
    "Repeatable": Cell("bias, deterministic", 8, 1024, 1024, 16, 16, 64),
    "Float mask": Cell("float mask", 4, 4096, 4096, 16, 16, 128),
    "Qwen2, one sequence": Cell("causal", 1, 2048, 2048, 28, 4, 128),
    "Multi-query": Cell("causal", 1, 4096, 4096, 32, 1, 128),
    "Llama 70B, one of 8 ranks": Cell("causal", 1, 8192, 8192, 8, 1, 128),
    "Gemma 2 27B": Cell("causal", 2, 8192, 8192, 32, 16, 128, softcap=50.0),
    "Gemma 2 9B": Cell("causal", 2, 8192, 8192, 16, 8, 256, window=(4095, 0), softcap=50.0),
    "MPT": Cell("causal, ALiBi", 8, 2048, 2048, 16, 16, 128),
    "gpt-oss": Cell("causal, sink", 2, 8192, 8192, 64, 8, 64, window=(127, 0)),
    "ModernBERT": Cell("full", 4, 8192, 8192, 12, 12, 64, window=(64, 64)),
    "DeepSeek": Cell("causal", 2, 4096, 4096, 32, 32, 192, 128),
    "Decode, short": Cell("decode", 1, 1, 512, 32, 8, 128),
    "Decode, ungrouped": Cell("decode", 32, 1, 1024, 32, 32, 64),
    "Decode, padded": Cell("decode, key padding", 16, 1, 4096, 32, 8, 128),
    "fp32 BERT": Cell("key padding", 32, 512, 512, 12, 12, 64, dtype=float32),
    "fp32 ViT": Cell("full", 64, 197, 197, 12, 12, 64, dtype=float32),
    "fp32 GPT": Cell("causal", 2, 2048, 2048, 16, 16, 128, dtype=float32),
    "fp32 narrow": Cell("full", 64, 256, 256, 8, 8, 16, dtype=float32),
    "fp32 Swin": Cell("bias", 4096, 49, 49, 3, 3, 32, dtype=float32),
    "fp32 decode": Cell("decode", 4, 1, 1024, 12, 12, 64, dtype=float32),
    "VAE": Cell("full", 4, 4096, 4096, 1, 1, 512),
    "Gemma 4": Cell("causal", 1, 4096, 4096, 8, 2, 512),
}


def kind(cell: Cell) -> str:
    """Each has kernels of its own, and so a mean of its own."""
    if cell.dtype == float32:
        return "fp32"
    return "heads over 256" if cell.size > 256 else "half types"


def directions(cell: Cell) -> tuple[str, ...]:
    return ("forward",) if "decode" in cell.mode else ("forward", "backward")
