"""`Muon(model)` gives Muon the hidden matrices and filters of real models, and nothing else."""

import re

import pytest
import torch
from torch import nn

from fusedopt import Muon

pytestmark = pytest.mark.cpu_only


def left_to_adamw(model):
    """The names of the parameters that are no vectors and that Muon does not take."""
    taken = {p for g in Muon(model).param_groups if g.get("use_muon", True) for p in g["params"]}
    assert all(param.dim() > 1 for param in taken)
    names = (name for name, p in model.named_parameters() if p.dim() > 1 and p not in taken)
    return {re.sub(r"\d+\.", "", name).removesuffix(".weight") for name in names}


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TRANSFORMERS = {
    "GPT2LMHeadModel": {"transformer.wte", "transformer.wpe"},
    "GPT2Model": {"wte", "wpe"},
    "LlamaForCausalLM": {"model.embed_tokens", "lm_head"},
    "LlamaForSequenceClassification": {"model.embed_tokens", "score"},
    "MixtralForCausalLM": {"model.embed_tokens", "lm_head"},
    "ViTForImageClassification": {
        *("vit.embeddings.cls_token", "vit.embeddings.position_embeddings", "classifier"),
    },
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    cls = getattr(pytest.importorskip("transformers"), name)
    with torch.device("meta"):
        assert left_to_adamw(cls(cls.config_class(**SMALL))) == TRANSFORMERS[name]


TORCHVISION = {
    "resnet18": {"fc"},
    "vit_b_32": {"class_token", "encoder.pos_embedding", "heads.head"},
    "convnext_tiny": {"features.layer_scale", "features.block", "classifier"},  # the depthwise ones
    "swin_t": {"features.attn.relative_position_bias_table", "head"},
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    with torch.device("meta"):
        model = pytest.importorskip("torchvision").models.get_model(name)
    assert left_to_adamw(model) == TORCHVISION[name]


def test_a_head_of_the_users_own_on_a_timm_model():
    with torch.device("meta"):
        body = pytest.importorskip("timm").create_model("resnet10t", num_classes=0)
        assert left_to_adamw(body) == set()
        assert left_to_adamw(nn.ModuleDict({"body": body, "top": nn.Linear(512, 9)})) == {"top"}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.up, self.down = (nn.Parameter(torch.ones(4, 8, 8)) for _ in range(2))
        self.up_bias = nn.Parameter(torch.ones(4, 8))


class OwnModel(nn.Module):
    """Its output layer comes first, and has no telling name."""

    def __init__(self, tied):
        super().__init__()
        self.decode, self.lookup = nn.Linear(8, 50), nn.Embedding(50, 8)
        self.decode.weight = self.lookup.weight if tied else self.decode.weight
        self.places = nn.Parameter(torch.ones(20, 8))
        self.norm = nn.LayerNorm((20, 8), bias=False)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
        self.attention = nn.MultiheadAttention(8, 2)
        self.blocks = nn.ModuleList([Experts()])


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_of_the_users_own(tied):
    model = OwnModel(tied)
    others = {"decode", "places", "norm", "conv.parametrizations.weight.original0"}
    assert left_to_adamw(model) == others | {"blocks.up_bias"} | (set() if tied else {"lookup"})
    (filters,) = (group["params"] for group in Muon(model).param_groups if group.get("flatten"))
    assert [param.shape for param in filters] == [(8, 8, 3)]


def test_only_the_last_layer_of_a_perceptron_is_its_head():
    for outputs in (1, 4):
        layers = {"a": nn.Linear(4, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, outputs)}
        assert left_to_adamw(nn.ModuleDict(layers)) == {"c"}


@pytest.mark.parametrize("name", ["out", "lm_head"])
def test_a_hidden_layer_with_a_tables_shape_does_not_hide_the_head(name):
    layers = {"places": nn.Embedding(8, 8), "hidden": nn.Linear(8, 8), name: nn.Linear(8, 5)}
    in_doubt = {"hidden"} if name == "out" else set()
    assert left_to_adamw(nn.ModuleDict(layers)) == {"places", name} | in_doubt


def test_attention_heads_are_neither_the_head_nor_experts():
    heads = nn.ModuleList(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4)) for _ in range(2))
    bare = {name: torch.ones(8, 2, 4) for name in ("query", "experts")}
    model = nn.ModuleDict({"heads": heads, "bare": nn.ParameterDict(bare), "out": nn.Linear(8, 5)})
    assert left_to_adamw(model) - {"heads"} == {"bare.query", "out"}


def test_groups_are_split_and_keep_their_keys():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    named = list(model.named_parameters())
    groups = [
        {"params": iter(named[:2]), "lr": 0.5, "eps": 1e-3, "tag": "first"},
        {"params": named[2:4], "use_muon": False},
        {"params": named[4:5], "use_muon": True},
    ]
    optimizer = Muon(groups, lr=0.02, adamw_lr=3e-4, adamw_betas=(0.9, 0.95), model=model)
    keys = "param_names", "lr", "eps", "betas", "tag"
    assert [tuple(map(group.get, keys)) for group in optimizer.param_groups] == [
        (["0.weight"], 0.5, 1e-3, None, "first"),
        (["0.bias"], 0.5, 1e-8, (0.9, 0.95), "first"),
        (["1.weight", "1.bias"], 3e-4, 1e-8, (0.9, 0.95), None),
        (["2.weight"], 0.02, 1e-7, None, None),
    ]


def test_a_model_whose_shapes_are_hidden_is_refused():
    with pytest.raises(ValueError, match=r"'weight' has no shape yet"):
        Muon(nn.LazyLinear(3))
    flattened = nn.Linear(3, 3)
    flattened.weight._fsdp_flattened = True
    with pytest.raises(ValueError, match=r"'weight' has been flattened"):
        Muon(flattened)
