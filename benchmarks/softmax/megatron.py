"""Times Megatron's own softmax class, and a GPT training step, on Apex's kernels and on ours."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core.fusions import fused_softmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func

import warpmax
from benchmarks import timing
from benchmarks.results import argument_parser, parse_for_gpu, save, table
from benchmarks.softmax.contenders import apex_module
from benchmarks.training import megatron_models
from benchmarks.training.optimizer_steps import adamw_step

SHAPES = [(4, 16, 2048, 2048), (1, 16, 4096, 4096)]
GPT: dict[str, Any] = {"num_layers": 12, "hidden_size": 1024, "num_attention_heads": 16}
VOCABULARY = 50304


def softmax_seconds(layer_class: Any, fused: bool, causal: bool, shape: tuple[int, ...]) -> float:
    """Forward plus backward, after a check against `warpmax.softmax`."""
    torch.manual_seed(0)
    batch, _, length, _ = shape
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn_like(x)
    if causal:
        mask, mask_type = megatron_models.causal_mask(batch, length, "cuda"), AttnMaskType.causal
    else:
        mask, mask_type = torch.rand_like(x[:, :1]) < 0.5, AttnMaskType.padding
    layer = layer_class(False, True, mask_type, fused, attention_mask_func, True, 0.5)
    torch.testing.assert_close(layer(x, mask), warpmax.softmax(x, scale=0.5, hide=mask))
    return timing.device_seconds(lambda: torch.autograd.grad(layer(x, mask), x, grad))


def step_seconds(fused: bool, shape: tuple[int, ...]) -> float:
    batch, _, length, _ = shape
    model = megatron_models.build(
        "gpt", VOCABULARY, length, torch.bfloat16, masked_softmax_fusion=fused, **GPT
    )
    tokens = torch.randint(VOCABULARY, (batch, length), device="cuda")
    mask = megatron_models.causal_mask(batch, length, "cuda")
    step = adamw_step(model, lambda: megatron_models.gpt_loss(model, tokens, mask))
    return timing.wall_seconds(step, calls=2, rounds=5)


def measure(layer_class: Any, fused: bool) -> dict[str, float]:
    seconds = {}
    for shape in SHAPES:
        size = "x".join(map(str, shape))
        seconds[f"causal softmax, {size}"] = softmax_seconds(layer_class, fused, True, shape)
        seconds[f"masked softmax, {size}"] = softmax_seconds(layer_class, fused, False, shape)
        seconds[f"GPT training step, {shape[0]}x{shape[2]} tokens"] = step_seconds(fused, shape)
    return seconds


def use_our_apex_modules() -> None:
    """What a machine with warpmax and no Apex imports."""
    sys.path.insert(0, str(Path(warpmax.__file__).parents[1]))
    for name in [name for name in sys.modules if name.endswith("softmax_cuda")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    assert apex_module("scaled_masked_softmax_cuda") is None, "install Apex in another folder"


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))

    steps: list[tuple[str, bool, Callable[[], object]]] = [("unfused", False, lambda: None)]
    if apex_module("scaled_masked_softmax_cuda"):
        steps.append(("Apex", True, lambda: None))
    baseline = steps[-1][0]
    steps += [
        ("warpmax, unpatched", True, use_our_apex_modules),
        ("warpmax, patched", True, warpmax.megatron.patch),
    ]
    columns = {}
    with megatron_models.one_rank("cuda"):
        for name, fused, switch in steps:
            switch()
            columns[name] = measure(fused_softmax.FusedScaleMaskSoftmax, fused)

    def entry(name: str, row: str) -> str:
        gain = f" ({columns[baseline][row] / columns[name][row]:.2f}x)" if "warpmax" in name else ""
        return f"{columns[name][row] * 1e3:.2f}{gain}"

    rows = ([row, *(entry(name, row) for name in columns)] for row in sorted(columns[baseline]))
    text = f"Measured on {timing.machine('cuda')}.\n\n"
    text += table([f"Milliseconds (times as fast as {baseline})", *columns], rows)
    save(arguments, "megatron_cuda", columns, text)
    print(text)


if __name__ == "__main__":
    main()
