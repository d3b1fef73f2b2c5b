"""A tiny model of each family that `fuse` covers, with a batch and the chains it must find.

Each shape needs its own compilation of a kernel, so all rows have 16 features, and all that reaches
a channel norm has 8 channels and 4 x 4 pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn

VOCABULARY = 37
# Rounding flips a ReLU here and there, and each flip shows in the gradients. Among fewer images,
# torch may have none by luck.
IMAGES = 16


@dataclass
class Family:
    build: Callable  # (dropout) -> model
    inputs: Callable  # () -> keyword or positional arguments
    chains: set  # labels that the report must have
    operators: set  # fused operators that a training step must launch


def library(name):
    return pytest.importorskip(name)


def tokens():
    ids = torch.randint(VOCABULARY, (2, 6))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def images():
    return (torch.randn(IMAGES, 3, 4, 4).to(memory_format=torch.channels_last),)


def conv(channels=8):
    return nn.Conv2d(channels, 8, 3, padding=1)


def sequential(p):
    return nn.Sequential(
        *(conv(3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(p)),
        *(conv(), nn.GroupNorm(2, 8), nn.SiLU(), conv()),
        *(nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(), nn.Flatten()),
        *(nn.Linear(128, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16)),
        *(nn.ReLU(inplace=True), nn.Dropout(p), nn.Linear(16, 16), nn.RMSNorm(16)),
    )


def torch_layer(cls, **options):
    return lambda p: cls(16, 2, 32, dropout=p, batch_first=True, **options)


def shrunk(resnet, first_block, second_block):
    """A library's ResNet with two blocks, of which the first has a norm in its shortcut."""
    resnet.conv1, resnet.bn1, resnet.maxpool = conv(3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 1, 1)
    first_block.downsample = nn.Sequential(conv(), nn.BatchNorm2d(8))
    resnet.layer1, resnet.fc = nn.Sequential(first_block, second_block), nn.Linear(8, 5)
    resnet.layer2, resnet.layer3, resnet.layer4 = nn.Identity(), nn.Identity(), nn.Identity()
    return resnet


def torchvision_resnet(p):
    resnet = library("torchvision").models.resnet
    with torch.device("meta"):  # all of its weights are replaced
        model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    return shrunk(model, resnet.Bottleneck(8, 2, base_width=256), resnet.BasicBlock(8, 8))


def torchvision_vit(p):
    vit = library("torchvision").models.VisionTransformer
    return vit(4, 2, 2, 2, 16, 32, dropout=p, num_classes=5)


def timm_resnet(p):
    resnet = library("timm").models.resnet
    model = resnet.ResNet(resnet.BasicBlock, (1, 1, 1, 1), num_classes=5, channels=(8, 8, 8, 8))
    return shrunk(model, resnet.BasicBlock(8, 8), resnet.BasicBlock(8, 8))


def timm_vit(p):
    vit = library("timm").models.VisionTransformer
    return vit(4, 2, num_classes=5, embed_dim=16, depth=2, num_heads=2, proj_drop_rate=p)


def timm_norm_act(p):
    return nn.Sequential(conv(3), library("timm").layers.BatchNormAct2d(8))


def gpt2(p):
    transformers = library("transformers")
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=16, n_layer=2, n_head=2, use_cache=False,
        resid_pdrop=p, embd_pdrop=p, attn_pdrop=0.0, bos_token_id=0, eos_token_id=None,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which Dynamo cannot trace
    return model


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def bert(p):
    transformers = library("transformers")
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=p, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config)


def decoder(name, **options):
    def build(p):
        transformers = library("transformers")
        config = getattr(transformers, f"{name}Config")(
            **SIZES, num_key_value_heads=1, use_cache=False, pad_token_id=0, eos_token_id=None,
            **options,
        )  # fmt: skip
        return getattr(transformers, f"{name}ForCausalLM")(config)

    return build


def diffusers_block(p):
    block = library("diffusers.models.resnet").ResnetBlock2D
    return block(in_channels=8, temb_channels=8, groups=2, dropout=p, use_in_shortcut=True)


def sequences(count):
    return lambda: tuple(torch.randn(2, 5, 16) for _ in range(count))


ADD_NORM, CHANNEL, LOSS = "dropout_add_row_norm", "channel_norm", "cross_entropy"
LLAMA_CHAINS = {"add + rms_norm + cast", "rms_norm + cast", "rotary embedding", "cross_entropy"}
FAMILIES = {
    "sequential": Family(
        sequential,
        images,
        {
            "bias + batch_norm + relu + dropout",
            "bias + group_norm + silu + cast",
            "bias + instance_norm + leaky_relu",
            "bias + layer_norm + gelu + cast",
            "bias + relu + dropout",
        },
        {CHANNEL, ADD_NORM},
    ),
    "encoder_layer": Family(
        torch_layer(nn.TransformerEncoderLayer),
        sequences(1),
        {"bias + dropout + add + layer_norm", "bias + relu + dropout"},
        {ADD_NORM},
    ),
    "encoder_layer_norm_first": Family(
        torch_layer(nn.TransformerEncoderLayer, norm_first=True, activation="gelu"),
        sequences(1),
        {"dropout + add + layer_norm + cast", "bias + gelu + dropout", "bias + dropout + add"},
        {ADD_NORM},
    ),
    "decoder_layer": Family(
        torch_layer(nn.TransformerDecoderLayer),
        sequences(2),
        {"dropout + add + layer_norm"},
        {ADD_NORM},
    ),
    "torchvision_resnet": Family(
        torchvision_resnet, images, {"batch_norm + relu", "batch_norm + add + relu"}, {CHANNEL}
    ),
    "torchvision_vit": Family(
        torchvision_vit,
        images,
        {"dropout + add + layer_norm + cast", "bias + dropout + add"},
        {ADD_NORM},
    ),
    "timm_resnet": Family(
        timm_resnet, images, {"batch_norm + relu", "batch_norm + add + relu"}, {CHANNEL}
    ),
    "timm_vit": Family(
        timm_vit,
        images,
        {"layer_norm + cast", "bias + dropout + add + layer_norm + cast"},
        {ADD_NORM},
    ),
    "timm_norm_act": Family(timm_norm_act, images, {"batch_norm + relu"}, {CHANNEL}),
    "gpt2": Family(
        gpt2,
        tokens,
        {
            "layer_norm + cast",
            "bias + dropout + add + layer_norm + cast",
            "bias + gelu",
            "bias + dropout + add",
            "cross_entropy",
        },
        {ADD_NORM, LOSS},
    ),
    "bert": Family(
        bert,
        tokens,
        {"bias + dropout + add + layer_norm + cast", "merged projections", "cross_entropy"},
        {ADD_NORM, LOSS},
    ),
    "llama": Family(
        decoder("Llama"),
        tokens,
        LLAMA_CHAINS | {"silu + mul"},
        {ADD_NORM, "row_norm", "activation", "rotary", LOSS},
    ),
    "gemma": Family(
        decoder("Gemma", head_dim=8),
        tokens,
        LLAMA_CHAINS | {"gelu + mul"},
        {ADD_NORM, "row_norm", "activation", "rotary", LOSS},
    ),
    "diffusers": Family(
        diffusers_block,
        # Not channels-last: torch 2.11's own GroupNorm would crash in backward on a CPU.
        lambda: (torch.randn(IMAGES, 8, 4, 4), torch.randn(IMAGES, 8)),
        {"group_norm + silu + cast", "bias + add + group_norm + silu + dropout + cast"},
        {CHANNEL},
    ),
}
