"""Other libraries' models, unedited, give their own results and gradients under the switch."""

import pytest
import torch

import warpmax


def vit():
    import timm

    sizes = {"img_size": 32, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    return model, {"x": torch.randn(2, 3, 32, 32)}


def swin():
    import timm

    sizes = {"img_size": 32, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2)}
    model = timm.create_model("swin_tiny_patch4_window7_224", window_size=4, **sizes)
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # as TIMM_FUSED_ATTN=2 sets it
    return model, {"x": torch.randn(2, 3, 32, 32)}


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 16)}
    return model, inputs | {"timestep": torch.tensor(3)}


def dit():
    import diffusers

    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8)
    inputs = {"timestep": torch.tensor([3, 4]), "class_labels": torch.tensor([1, 2])}
    return model, inputs | {"hidden_states": torch.randn(2, 4, 8, 8)}


def vae():
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=(32,)), {"sample": torch.randn(2, 3, 8, 8)}


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
    return model, {"input_ids": torch.randint(50, (2, 9)), "attention_mask": mask}


@pytest.mark.parametrize(
    ("library", "build"),
    [
        *(("timm", build) for build in (vit, swin)),
        *(("diffusers", build) for build in (unet, dit, vae)),
        ("transformers", llama),
    ],
)
def test_results_and_gradients(device, library, build):
    pytest.importorskip(library)
    model, inputs = build()
    model.to(device, torch.float64).eval()
    for name, tensor in inputs.items():
        inputs[name] = tensor.to(device, torch.float64 if tensor.is_floating_point() else None)

    def results():
        out = model(**inputs)
        out = out if torch.is_tensor(out) else out[0]
        weights = list(model.parameters())
        return out, *torch.autograd.grad(out.sin().sum(), weights, materialize_grads=True)

    want = results()
    with warpmax.enable(force=True) as switch:
        got = results()
    assert switch.served["scaled_dot_product_attention"] > 0
    assert switch.left == {}
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
