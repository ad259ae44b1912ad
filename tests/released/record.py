"""Records what a release promises its users, into a folder named for its version.

Run it once for each release, with that release installed. The folders never change afterwards.
"""

import importlib
import inspect
import json
from pathlib import Path

import torch

import warpmax

MODULES = [
    "warpmax",
    "warpmax.flash_attn",
    "warpmax.megatron",
    "warpmax.raw",
    "warpmax.transformers",
    "generic_scaled_masked_softmax_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
]


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"]):
            value = getattr(module, name)
            members = {"": value} if inspect.isfunction(value) else vars(value)
            for member in members:
                function = getattr(value, member) if member else value
                if inspect.isfunction(function) and (member == "__init__" or member[:1] != "_"):
                    found[f"{module.__name__}:{name}.{member}".rstrip(".")] = parameters(function)
    return found


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("warpmax::")]
    return [str(torch._C._get_schema(name, "")) for name in sorted(names)]


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sink = torch.nn.Parameter(torch.randn(2))

    def forward(self, q, offsets):
        x = q.transpose(1, 2) @ q.permute(0, 2, 3, 1)
        options = {"bias": x, "hide": x > 3, "window": (3, 1), "softcap": 5.0, "sink": self.sink}
        y = warpmax.softmax(x, scale=0.5, alibi_slopes=self.sink.detach(), **options)
        packed = [q[0]] * 3
        return (
            y,
            *warpmax.attention(q, q, q, return_lse=True, **options),
            warpmax.attention(q, q, q, return_probs=True)[1].detach(),
            warpmax.attention_varlen(*packed, offsets, offsets, 4, 4, causal=True),
            warpmax.softmax_backward(x, y, scale=2.0),
            warpmax.softmax_backward(x.detach(), y.detach(), out=torch.zeros_like(x)),
            warpmax.softmax_(x.detach().clone(), causal=True),
            warpmax.softmax(x, dropout_p=0.3),
            warpmax.attention(q, q, q, dropout_p=0.3),
        )


def results_and_gradient(module, q, *others):
    torch.manual_seed(0)
    results = module(q := q.detach().requires_grad_(), *others)
    results = [results] if torch.is_tensor(results) else list(results)
    total = sum(result.nan_to_num(0, 0, 0).square().sum() for result in results)
    return [*(result.detach() for result in results), *torch.autograd.grad(total, q)]


def megatron_modules():
    """Each with its inputs."""
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, softmax_type="learnable", window_size=(3, 0))
    core = warpmax.megatron.DotProductAttention(config, 1, AttnMaskType.causal, "self").eval()
    softmax = warpmax.megatron.FusedScaleMaskSoftmax(
        False, False, AttnMaskType.causal, True, None, True, 0.5
    )
    return [(core, (*torch.randn(3, 6, 2, 2, 8), None)), (softmax, (torch.randn(1, 2, 6, 6), None))]


def main():
    torch.manual_seed(0)
    folder = Path(__file__).parent / warpmax.__version__
    folder.mkdir()
    interface = {"schemas": schemas(), "signatures": signatures()}
    lines = json.dumps(interface).replace(']], "', ']],\n"').replace(')", "', ')",\n"')
    (folder / "interface.json").write_text(lines + "\n")

    module, inputs = EveryOp(), (torch.randn(1, 6, 2, 8), torch.tensor([0, 2, 6]))
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "program.pt2")
    torch.save((inputs, results_and_gradient(module, *inputs)), folder / "program_results.pt")

    modules = [
        (m, m.state_dict(), given, results_and_gradient(m, *given))
        for m, given in megatron_modules()
    ]
    torch.save(modules, folder / "megatron_modules.pt")


if __name__ == "__main__":
    main()
