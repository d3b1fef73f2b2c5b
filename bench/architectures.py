"""Tiny models of many architectures, built from configurations with no download.

They share their widths wherever the architecture allows, so that few kernels compile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

WIDTH, HEADS, HEAD, WORDS, BATCH, LENGTH, PIXELS = 64, 2, 32, 128, 2, 12, 32


class Case(NamedTuple):
    model: nn.Module
    inputs: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}  # noqa: RUF012


# Each is set where a configuration has a field of that name.
_SIZES: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], WIDTH),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "q_lora_rank"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "n_inner", "hidden_dim"], 2 * WIDTH),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 2 * WIDTH),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 2 * WIDTH),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size"], 2 * WIDTH),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], HEADS),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], HEADS),
    **dict.fromkeys(["head_dim", "d_kv", "v_head_dim"], HEAD),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"], HEAD // 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "decoder_start_token_id": 1,
    "kv_lora_rank": WIDTH,
    "num_experts_per_tok": 2,
    "vocab_size": WORDS,
    "image_size": PIXELS,
    "patch_size": 8,
    "use_cache": False,
}


def _images() -> torch.Tensor:
    return torch.randn(BATCH, 3, PIXELS, PIXELS)


def from_transformers(kind: str, head: str = "ForCausalLM", **settings: Any) -> Case:
    """Any model type of transformers, such as `llama`, under the head of an `AutoModel` class."""
    import transformers

    cls = transformers.CONFIG_MAPPING[kind]
    known = {*vars(cls()), *cls.attribute_map}
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    if "qk_rope_head_dim" in sizes:  # latent attention has no groups, and names its own widths
        sizes = {n: size for n, size in sizes.items() if n != "head_dim"}
        sizes["num_key_value_heads"] = HEADS
    model = getattr(transformers, f"AutoModel{head}").from_config(cls(**sizes | settings))
    if model.main_input_name == "pixel_values":
        return Case(model, (_images(),))
    tokens = torch.randint(2, WORDS, (BATCH, LENGTH))
    return Case(model, (), {"input_ids": tokens} | ({"labels": tokens} if head else {}))


def from_timm(name: str, **settings: Any) -> Case:
    import timm

    return Case(timm.create_model(name, num_classes=WORDS, **settings), (_images(),))


def _timm_transformer(name: str, **settings: Any) -> Case:
    sizes = {"img_size": PIXELS, "patch_size": 8, "embed_dim": WIDTH, "num_heads": HEADS}
    return from_timm(name, depth=2, drop_path_rate=0.1, **sizes | settings)


def _from_torchvision(make: Callable[[Any], nn.Module]) -> Case:
    import torchvision

    return Case(make(torchvision.models), (_images(),))


def _mobilenet_v3(models: Any) -> nn.Module:
    block = functools.partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(16, 3, WIDTH, 16, False, "RE", 1), block(16, 3, WIDTH, 16, True, "HS", 2)]
    return models.MobileNetV3(blocks, WIDTH, WORDS)


def _from_diffusers(name: str, keywords: Callable[[], dict[str, Any]], **settings: Any) -> Case:
    import diffusers

    return Case(getattr(diffusers, name)(**settings), (), keywords())


def _latents(*shape: int, text: bool = True, **more: Any) -> Callable[[], dict[str, Any]]:
    def keywords() -> dict[str, Any]:
        given = {"hidden_states": torch.randn(BATCH, *shape), "timestep": torch.tensor([1, 5])}
        return (
            given | more | ({"encoder_hidden_states": torch.randn(BATCH, 4, WIDTH)} if text else {})
        )

    return keywords


def _flux_inputs() -> dict[str, Any]:
    places = {"img_ids": torch.rand(LENGTH, 3) * 4, "txt_ids": torch.zeros(4, 3)}
    given = _latents(LENGTH, 4, pooled_projections=torch.randn(BATCH, WIDTH), **places)()
    return given | {"timestep": torch.rand(BATCH)}


def _unet_inputs(**more: Any) -> dict[str, Any]:
    return {"sample": torch.randn(BATCH, 4, 8, 8), "timestep": torch.tensor([1, 5]), **more}


_CAUSAL = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2"),
    *("gemma3_text", "phi", "phi3", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon"),
    *("stablelm", "starcoder2", "olmo", "olmo2", "cohere", "granite", "glm4", "nemotron"),
    *("deepseek_v2", "deepseek_v3", "gpt_oss", "llama4_text", "persimmon", "nanochat"),
]
_MASKED = "bert", "roberta", "distilbert", "albert", "deberta-v2", "modernbert", "roformer"
_ATTENTION = {"num_attention_heads": HEADS, "attention_head_dim": HEAD, "num_layers": 1}
_UNET = {"in_channels": 4, "out_channels": 4, "block_out_channels": (WIDTH,), "layers_per_block": 1}
_TWO_STAGES = {"depths": [1, 1], "num_heads": [HEADS] * 2, "embed_dim": WIDTH, "patch_size": 4}
_make = functools.partial

ARCHITECTURES: dict[str, Callable[[], Case]] = {
    **{f"transformers/{kind}": _make(from_transformers, kind) for kind in _CAUSAL},
    **{f"transformers/{kind}": _make(from_transformers, kind, "ForMaskedLM") for kind in _MASKED},
    "transformers/t5": _make(from_transformers, "t5", "ForSeq2SeqLM", decoder_start_token_id=1),
    "transformers/bart": _make(from_transformers, "bart", "ForSeq2SeqLM"),
    "transformers/mamba": _make(from_transformers, "mamba"),
    **{
        f"transformers/{kind}": _make(from_transformers, kind, "")
        for kind in ("vit", "dinov2", "dinov3_vit", "clip_vision_model")
    },
    "timm/vit": _make(_timm_transformer, "vit_tiny_patch16_224", init_values=0.1, qk_norm=True),
    "timm/eva02": _make(_timm_transformer, "eva02_tiny_patch14_224", mlp_ratio=2),
    "timm/beit": _make(_timm_transformer, "beit_base_patch16_224"),
    "timm/swin": _make(
        from_timm, "swin_tiny_patch4_window7_224", img_size=PIXELS, window_size=4, **_TWO_STAGES
    ),
    "timm/convnext": _make(from_timm, "convnext_atto", depths=(1,) * 4, dims=(WIDTH,) * 4),
    "timm/resnet": _make(from_timm, "resnet10t", channels=(WIDTH,) * 4),
    "timm/efficientnet": _make(from_timm, "test_efficientnet"),
    "timm/mambaout": _make(from_timm, "mambaout_femto", depths=(1,) * 4, dims=(WIDTH,) * 4),
    "torchvision/resnet": _make(
        _from_torchvision, lambda m: m.ResNet(m.resnet.BasicBlock, [1] * 4, WORDS)
    ),
    "torchvision/mobilenet_v2": _make(
        _from_torchvision, lambda m: m.MobileNetV2(WORDS, 0.5, [[2, 32, 2, 1]])
    ),
    "torchvision/mobilenet_v3": _make(_from_torchvision, _mobilenet_v3),
    "torchvision/densenet": _make(_from_torchvision, lambda m: m.DenseNet(16, (1, 1), WIDTH)),
    "torchvision/convnext": _make(
        _from_torchvision,
        lambda m: m.ConvNeXt(
            [m.convnext.CNBlockConfig(WIDTH, after, 1) for after in (WIDTH, None)], 0.1
        ),
    ),
    "torchvision/vit": _make(
        _from_torchvision, lambda m: m.VisionTransformer(PIXELS, 8, 2, HEADS, WIDTH, 2 * WIDTH, 0.1)
    ),
    "diffusers/unet": _make(
        _from_diffusers,
        "UNet2DModel",
        _unet_inputs,
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
        **_UNET,
    ),
    "diffusers/conditional_unet": _make(
        _from_diffusers,
        "UNet2DConditionModel",
        lambda: _unet_inputs(encoder_hidden_states=torch.randn(BATCH, 4, WIDTH)),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=WIDTH,
        **_UNET,
    ),
    "diffusers/dit": _make(
        _from_diffusers,
        "DiTTransformer2DModel",
        _latents(4, 8, 8, text=False, class_labels=torch.tensor([1, 2])),
        sample_size=8,
        **_ATTENTION,
    ),
    "diffusers/sd3": _make(
        _from_diffusers,
        "SD3Transformer2DModel",
        _latents(16, 8, 8, pooled_projections=torch.ones(BATCH, WIDTH)),
        sample_size=8,
        qk_norm="rms_norm",
        **dict.fromkeys(["joint_attention_dim", "caption_projection_dim"], WIDTH),
        **_ATTENTION | {"num_layers": 2, "pooled_projection_dim": WIDTH},
    ),
    "diffusers/flux": _make(
        _from_diffusers,
        "FluxTransformer2DModel",
        _flux_inputs,
        in_channels=4,
        num_single_layers=1,
        axes_dims_rope=(8, 12, 12),
        **dict.fromkeys(["joint_attention_dim", "pooled_projection_dim"], WIDTH),
        **_ATTENTION,
    ),
    "diffusers/wan": _make(
        _from_diffusers,
        "WanTransformer3DModel",
        _latents(16, 2, 4, 4),
        text_dim=WIDTH,
        ffn_dim=2 * WIDTH,
        **_ATTENTION,
    ),
}
