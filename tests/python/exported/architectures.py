"""Architectures from timm, torchvision, transformers and diffusers, made small, with random weights and no dropout."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from cases import Case
from torch import nn

ARCHITECTURES: dict[str, Callable[[], Case]] = {}
VOCABULARY = 100


def pictures(side: int, name: str = "x") -> Callable[[int], dict[str, torch.Tensor]]:
    return lambda size: {name: torch.randn(2 + size, 3, side, side)}


def from_timm(name: str, side: int = 64, **settings: Any) -> None:
    def build() -> Case:
        import timm

        return Case(timm.create_model(name, num_classes=10, **settings), pictures(side))

    ARCHITECTURES[f"timm/{name}"] = build


def from_torchvision(name: str, side: int = 64, frames: int | None = None, **settings: Any) -> None:
    def build() -> Case:
        import torchvision

        model = torchvision.models.get_model(name, num_classes=10, **settings)
        if frames is None:
            return Case(model, pictures(side, next(iter(signature(model.forward).parameters))))
        return Case(model, lambda size: {"x": torch.randn(2 + size, 3, frames, side, side)})

    ARCHITECTURES[f"torchvision/{name}"] = build


def text(size: int, labels: str | None = "tokens") -> dict[str, torch.Tensor]:
    """A batch whose first row is padded."""
    tokens = torch.randint(3, VOCABULARY, (2 + size, 9 + 3 * size))
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    batch = {"input_ids": tokens * mask, "attention_mask": mask}
    if labels == "tokens":
        batch["labels"] = tokens.masked_fill(mask == 0, -100)
    elif labels == "classes":
        batch["labels"] = torch.randint(0, 2, (2 + size,))
    return batch


def labelled_text(size: int) -> dict[str, torch.Tensor]:
    return text(size, "classes")


def labelled_pictures(size: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(2 + size, 3, 32, 32), "labels": torch.randint(0, 2, (2 + size,))}


def from_transformers(name: str, inputs: Callable[[int], dict[str, torch.Tensor]] = text, **settings: Any) -> None:
    def build() -> Case:
        import transformers

        model_class = getattr(transformers, name)
        config = model_class.config_class(**settings)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and ("dropout" in key or "drop" in key):
                setattr(config, key, 0.0)
        config.use_cache = False
        return Case(model_class(config), inputs)

    ARCHITECTURES[f"transformers/{name}"] = build


def from_diffusers(name: str, inputs: Callable[[int], dict[str, torch.Tensor]], **settings: Any) -> None:
    def build() -> Case:
        import diffusers

        diffusers.logging.set_verbosity_error()
        return Case(getattr(diffusers, name)(**settings), inputs)

    ARCHITECTURES[f"diffusers/{name}"] = build


from_timm("resnet18")
from_timm("seresnext26d_32x4d")
from_timm("convnext_atto")
from_timm("convnextv2_atto")
from_timm("tf_efficientnet_b0")
from_timm("mobilenetv3_small_050")
from_timm("regnety_002")
from_timm("nf_resnet26")
from_timm("ghostnet_050")
from_timm("mobilevit_xxs")
from_timm("vit_tiny_patch16_224", img_size=64, depth=2)
from_timm("swin_tiny_patch4_window7_224", side=56, img_size=56, embed_dim=24, depths=(2, 2), num_heads=(2, 4))
from_timm("beit_base_patch16_224", img_size=64, depth=2, embed_dim=48, num_heads=4)
from_timm("eva02_tiny_patch14_224", side=56, img_size=56, depth=2)
from_timm("mixer_s32_224", img_size=64)
from_timm("poolformer_s12")
from_timm("pvt_v2_b0")
from_timm("xcit_nano_12_p16_224", img_size=64, depth=2)

from_torchvision("shufflenet_v2_x0_5")
from_torchvision("squeezenet1_1")
from_torchvision("densenet121")
from_torchvision("mobilenet_v2", width_mult=0.25)
from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)
from_torchvision("swin_v2_t")
from_torchvision("r2plus1d_18", side=32, frames=4)

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LANGUAGE = {**SMALL, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**LANGUAGE, "num_key_value_heads": 2, "head_dim": 8}
BOTH_STACKS = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    **{f"{stack}_layers": 1 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 64 for stack in ("encoder", "decoder")},
}
from_transformers("BertForSequenceClassification", labelled_text, **LANGUAGE)
from_transformers("RobertaForMaskedLM", **LANGUAGE)
from_transformers("AlbertForMaskedLM", **LANGUAGE, embedding_size=16)
from_transformers(
    "DistilBertForSequenceClassification", labelled_text, vocab_size=VOCABULARY, dim=32, n_heads=4, n_layers=2
)
from_transformers(
    "DebertaV2ForMaskedLM", **LANGUAGE, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
)
from_transformers("ModernBertForMaskedLM", **LANGUAGE, cls_token_id=1, sep_token_id=2, local_attention=4)
from_transformers("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4)
from_transformers("GPTNeoXForCausalLM", **LANGUAGE)
from_transformers("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=32, n_layer=2, n_head=4)
from_transformers("LlamaForCausalLM", **GROUPED)
from_transformers("MistralForCausalLM", **GROUPED, sliding_window=4)
from_transformers("Qwen3ForCausalLM", **GROUPED)
from_transformers("Gemma2ForCausalLM", **GROUPED)
from_transformers(
    "T5ForConditionalGeneration",
    vocab_size=VOCABULARY,
    d_model=32,
    d_kv=8,
    d_ff=64,
    num_layers=2,
    num_heads=4,
    decoder_start_token_id=0,
)
from_transformers("BartForConditionalGeneration", **BOTH_STACKS)
from_transformers(
    "Dinov2ForImageClassification",
    labelled_pictures,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=48,
    patch_size=8,
)
from_transformers(
    "SegformerForSemanticSegmentation",
    lambda size: {"pixel_values": torch.randn(2 + size, 3, 64, 64), "labels": torch.randint(0, 2, (2 + size, 64, 64))},
    hidden_sizes=[8, 16, 20, 32],
    depths=[1, 1, 1, 1],
    decoder_hidden_size=16,
)
from_transformers(
    "WhisperForConditionalGeneration",
    lambda size: {"input_features": torch.randn(2 + size, 8, 20), "labels": text(size)["labels"]},
    **BOTH_STACKS,
    num_mel_bins=8,
    max_source_positions=10,
    pad_token_id=0,
    decoder_start_token_id=1,
)
from_transformers(
    "Wav2Vec2ForSequenceClassification",
    lambda size: {"input_values": torch.randn(2 + size, 400), "labels": torch.randint(0, 2, (2 + size,))},
    **SMALL,
    conv_dim=(16, 16),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    apply_spec_augment=False,
)


def noisy(size: int, name: str = "sample") -> dict[str, torch.Tensor]:
    return {name: torch.randn(2 + size, 4, 16, 16), "timestep": torch.randint(0, 20, (2 + size,))}


BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
UNET = {**BLOCKS, "sample_size": 16, "in_channels": 4, "out_channels": 4}
from_diffusers(
    "UNet2DModel",
    noisy,
    **UNET,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
from_diffusers(
    "UNet2DConditionModel",
    lambda size: {**noisy(size), "encoder_hidden_states": torch.randn(2 + size, 5, 16)},
    **UNET,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
)
from_diffusers(
    "AutoencoderKL",
    pictures(16, "sample"),
    **BLOCKS,
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
from_diffusers(
    "AutoencoderKLWan",
    lambda size: {"sample": torch.randn(2 + size, 3, 5, 16, 16)},
    base_dim=8,
    z_dim=4,
    dim_mult=[1, 2, 2, 2],
    num_res_blocks=1,
)
from_diffusers(
    "SD3Transformer2DModel",
    lambda size: {
        **noisy(size, "hidden_states"),
        "encoder_hidden_states": torch.randn(2 + size, 5, 16),
        "pooled_projections": torch.randn(2 + size, 16),
    },
    sample_size=16,
    in_channels=4,
    out_channels=4,
    num_layers=2,
    attention_head_dim=8,
    num_attention_heads=2,
    joint_attention_dim=16,
    caption_projection_dim=16,
    pooled_projection_dim=16,
)


def transformer() -> Case:
    model = nn.Transformer(32, 4, 1, 1, 64, dropout=0.0, batch_first=True)
    return Case(model, lambda size: {"src": torch.randn(2 + size, 6 + size, 32), "tgt": torch.randn(2 + size, 4, 32)})


ARCHITECTURES["torch/Transformer"] = transformer


def optical_flow() -> Case:
    import torchvision

    def frames(size: int) -> dict[str, Any]:
        return {name: torch.randn(2 + size, 3, 128, 128) for name in ("image1", "image2")}

    model = torchvision.models.optical_flow.raft_small()
    model.forward.__func__.__defaults__ = (2,)  # Two updates of the flow are enough.
    # Its frames can't be smaller, and with so many ReLUs, some input is always zero but for rounding.
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.forward = nn.functional.silu
    return Case(model, frames)


ARCHITECTURES["torchvision/raft_small"] = optical_flow
from_timm("levit_128s", side=224)
from_timm("maxvit_pico_rw_256", img_size=64)
from_timm("focalnet_tiny_srf")
from_transformers(
    "CLIPModel",
    lambda size: {**text(size, None), "pixel_values": torch.randn(2 + size, 3, 32, 32)},
    text_config=LANGUAGE,
    vision_config={**SMALL, "image_size": 32, "patch_size": 8},
    projection_dim=16,
)
from_transformers("MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, state_size=4)
from_transformers("MixtralForCausalLM", **GROUPED, num_local_experts=4)
from_transformers("ConvBertForMaskedLM", **LANGUAGE, embedding_size=32)
from_diffusers(
    "FluxTransformer2DModel",
    lambda size: {
        "hidden_states": torch.randn(2 + size, 12, 4),
        "encoder_hidden_states": torch.randn(2 + size, 5, 16),
        "pooled_projections": torch.randn(2 + size, 16),
        "timestep": torch.rand(2 + size) / 50,
        "img_ids": torch.randint(0, 4, (12, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    },
    in_channels=4,
    num_layers=1,
    num_single_layers=1,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=16,
    pooled_projection_dim=16,
    axes_dims_rope=(4, 4, 8),
)
from_diffusers(
    "VQModel",
    pictures(16, "sample"),
    **BLOCKS,
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
