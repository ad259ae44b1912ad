"""Times transformers' `generate_batch` on warpmax and on "sdpa", with long prompts."""

import time
from typing import Any

import torch
import transformers

import warpmax
from benchmarks import timing
from benchmarks.configs import QWEN3_0_6B
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

PROMPT_LENGTHS = range(2048, 8193, 1024)
NEW_TOKENS = 128


def tokens_per_second(model: Any, prompts: list[list[int]]) -> float:
    """From the call to its return, with the making of the cache and of any CUDA graphs."""
    generation = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(num_blocks=192, max_batch_tokens=2048)
    start = time.perf_counter()
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    seconds = time.perf_counter() - start
    generated = sum(len(result.generated_tokens) for result in results.values())
    assert generated == len(prompts) * NEW_TOKENS, "a request failed"
    return generated / seconds


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))
    warpmax.transformers.register()
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**QWEN3_0_6B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in PROMPT_LENGTHS]
    model(torch.tensor(prompts[:1], device="cuda")[:, :64])  # so that neither pays for cuBLAS
    rates = {}
    for name in ("warpmax", "sdpa"):
        model.set_attn_implementation(name)
        rates[name] = tokens_per_second(model, prompts)

    machine = f"{timing.machine('cuda')}, transformers {transformers.__version__}"
    results: Record = {"machine": machine, "tokens per second": rates}
    rows = ([name, f"{rate:.0f}"] for name, rate in rates.items())
    text = f"{machine}.\n\n" + table(["Attention", "New tokens per second"], rows)
    save(arguments, "generation_cuda", results, text)
    print(text)


if __name__ == "__main__":
    main()
