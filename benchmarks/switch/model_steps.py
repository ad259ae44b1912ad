"""Steps of other libraries' models, at their real sizes and with random weights.

Each imports its library late, so that the stand-in for flash-attn is there first.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, nn

from benchmarks.configs import QWEN3_0_6B
from benchmarks.training.optimizer_steps import adamw_step

# A model, and a step that returns its loss or its result.
Step = tuple[Any, Callable[[], Tensor]]


def _inference(model: Any, find_result: Callable[[], Tensor]) -> Step:
    return model.eval(), torch.no_grad()(find_result)


def _timm(name: str, batch: int, device: str) -> Step:
    import timm

    with torch.device(device):
        model = timm.create_model(name).to(bfloat16)
        images = torch.randn(batch, 3, 224, 224, dtype=bfloat16)
        classes = torch.randint(1000, (batch,))
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            vars(module)["fused_attn"] = True  # as TIMM_FUSED_ATTN=2 sets it, which Swin needs
    return model, adamw_step(model, lambda: nn.functional.cross_entropy(model(images), classes))


def _transformer(device: str) -> Step:
    with torch.device(device):
        model = nn.Transformer(batch_first=True, dtype=bfloat16)
        source, target, wanted = torch.randn(3, 64, 512, 512, dtype=bfloat16)
    mask = model.generate_square_subsequent_mask(512, torch.device(device), bfloat16)
    run = partial(model, source, target, tgt_mask=mask, tgt_is_causal=True)
    return model, adamw_step(model, lambda: nn.functional.mse_loss(run(), wanted))


def _diffusers(name: str, device: str, **settings: Any) -> tuple[Any, Callable[..., Tensor]]:
    """The model, and what makes its inputs."""
    import diffusers

    with torch.device(device):
        model = getattr(diffusers, name)(**settings)
    return model.bfloat16(), partial(torch.randn, device=device, dtype=bfloat16)


def _unet(device: str) -> Step:
    model, randn = _diffusers("UNet2DConditionModel", device, cross_attention_dim=768)
    inputs = randn(8, 4, 64, 64), torch.tensor(500, device=device), randn(8, 77, 768)
    return _inference(model, lambda: model(*inputs).sample)


def _dit(device: str) -> Step:
    model, randn = _diffusers("DiTTransformer2DModel", device)
    inputs = randn(64, 4, 32, 32), *torch.randint(1000, (2, 64), device=device)
    return _inference(model, lambda: model(*inputs).sample)


def _vae(device: str) -> Step:
    model, randn = _diffusers(
        "AutoencoderKL",
        device,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    latents = randn(1, 4, 128, 128)
    return _inference(model, lambda: model.decode(latents).sample)


def _flux(device: str) -> Step:
    model, randn = _diffusers("FluxTransformer2DModel", device, num_layers=2, num_single_layers=4)
    inputs = randn(1, 4096, 64), randn(1, 512, 4096), randn(1, 768), randn(1).abs()
    positions = randn(4096, 3), randn(512, 3)
    return _inference(model, lambda: model(*inputs, *positions).sample)


def _padded_text(device: str) -> dict[str, Tensor]:
    with torch.device(device):
        keep = torch.arange(512) < torch.linspace(128, 512, 64)[:, None]
        return {"input_ids": torch.randint(30_000, keep.shape), "attention_mask": keep.long()}


def _bert(dtype: torch.dtype, device: str) -> Step:
    import transformers

    with torch.device(device):
        model = transformers.AutoModel.from_config(transformers.BertConfig(), dtype=dtype)
    inputs = _padded_text(device)
    return _inference(model, lambda: model(**inputs).pooler_output)


def _sentences(device: str) -> Step:
    import sentence_transformers
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        _bert(bfloat16, device)[0].save_pretrained(folder)
        transformers.BertTokenizer().save_pretrained(folder)
        model = sentence_transformers.SentenceTransformer(folder, device=device).to(bfloat16)
    inputs = _padded_text(device)
    return _inference(model, lambda: model(dict(inputs))["sentence_embedding"])


def _qwen3(dtype: torch.dtype, batch: int, device: str) -> Step:
    import transformers

    with torch.device(device):
        config = transformers.Qwen3Config(**QWEN3_0_6B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        tokens = torch.randint(config.vocab_size, (batch, 2048))
    return model, adamw_step(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)


def _tower(device: str) -> Step:
    from transformers.models import qwen2_5_vl

    config = qwen2_5_vl.Qwen2_5_VLVisionConfig(hidden_size=1280)
    tower = qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
    with torch.device(device):
        model = tower._from_config(config, dtype=bfloat16)
        grids = torch.tensor([[1, 64, 64]] * 2)
        patches = torch.randn(2 * 64 * 64, 3 * 2 * 14 * 14, dtype=bfloat16)
    return _inference(model, lambda: model(patches, grids).last_hidden_state)


class Row(NamedTuple):
    label: str
    build: Callable[[str], Step]
    attention: str = ""  # the library's name for the attention to choose, if not its default


_QWEN3 = "Qwen3 0.6B, training, 4x2048", partial(_qwen3, bfloat16, 4)
_FLUX = "diffusers Flux, six layers, 4608 tokens", _flux
_TOWER = "Qwen2.5-VL's tower, two images of 896x896", _tower
ROWS = {
    "vit": Row("timm ViT-B, training, 256 images", partial(_timm, "vit_base_patch16_224", 256)),
    "swin": Row(
        "timm Swin-T, training, 256 images", partial(_timm, "swin_tiny_patch4_window7_224", 256)
    ),
    "transformer": Row("`nn.Transformer`, training, 64x512", _transformer),
    "unet": Row("diffusers UNet of Stable Diffusion 1.5, 8 images", _unet),
    "dit": Row("diffusers DiT-XL, 64 images", _dit),
    "vae": Row("diffusers VAE, decoding 1024x1024", _vae),
    "flux": Row(*_FLUX),
    "flux-flash": Row(*_FLUX, "flash"),
    "sentences": Row("sentence-transformers, BERT base, padded to 64x512", _sentences),
    "qwen3": Row(*_QWEN3),
    "qwen3-flash": Row(*_QWEN3, "flash_attention_2"),
    "tower": Row(*_TOWER, "warpmax"),
    "tower-flash": Row(*_TOWER, "flash_attention_2"),
    "qwen3-fp32": Row(
        "Qwen3 0.6B in fp32, training, 1x2048", partial(_qwen3, torch.float32, 1), "warpmax"
    ),
    "bert-fp32": Row(
        "BERT base in fp32, padded to 64x512", partial(_bert, torch.float32), "warpmax"
    ),
}
