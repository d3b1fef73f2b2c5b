"""transformers' models once fused: losses, generation, saving, checkpointing and adapters."""

import copy
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from fusedopt.fusion.runtime import losses
from fusedopt.fusion.runtime.accuracy import TokenAccuracy
from tests.fusion import blocks, compare, models
from tests.fusion.models import FAMILIES

transformers = pytest.importorskip("transformers")
NEAR = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["gpt2", "bert", "llama"])
def model(request):
    return compare.shaken(FAMILIES[request.param].build(0.25))


@pytest.fixture(params=["gpt2", "llama"])
def decoder(request):
    return compare.shaken(FAMILIES[request.param].build(0.0))


def loss_and_gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**batch)
    output.loss.backward()
    return output, [output.loss.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize("linear_loss", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(7)},
        {"num_items_in_batch": 7},
        {"shift_labels": torch.arange(12).view(2, 6)},
        {"attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2]), "use_cache": True},
    ],
    ids=["tensor count", "int count", "shifted labels", "padding and a cache"],
)
def test_the_loss_takes_what_trainer_passes(decoder, extra, linear_loss, references):
    batch, twin = models.tokens() | extra, compare.fused_copy(decoder, linear_loss=linear_loss)
    got, wanted = (loss_and_gradients(each, batch)[1] for each in (twin, decoder))
    torch.testing.assert_close(got, wanted, **NEAR)


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_linear_loss_makes_no_logits(name, compiled, device, kernels, launched):
    model = compare.shaken(FAMILIES[name].build(0.0)).to(device)
    batch, twin = (
        compare.moved(models.tokens(), device),
        compare.fused_copy(model, linear_loss=True),
    )
    if compiled:
        torch.compiler.reset()
        twin.compile(backend="eager", fullgraph=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        output, got = loss_and_gradients(twin, batch)
    assert output.logits is None
    assert "fusedopt::linear_cross_entropy" in {event.key for event in trace.key_averages()}
    torch.testing.assert_close(got, loss_and_gradients(model, batch)[1], **NEAR)


def test_logits_stay_without_labels_in_eval_and_under_a_hook(model):
    twin, batch = copy.deepcopy(compare.fused_copy(model, linear_loss=True)), models.tokens()
    assert twin(**batch).logits is None
    assert twin(batch["input_ids"]).logits is not None
    with twin.get_output_embeddings().register_forward_hook(lambda *_: None):
        assert twin(**batch).logits is not None
    torch.testing.assert_close(twin.eval()(**batch), model.eval()(**batch), **NEAR)
    fusedopt.fuse(twin.train())
    assert twin(**batch).logits is not None


def test_the_linear_loss_keeps_the_positions_in_an_output(decoder):
    twin, batch = compare.fused_copy(decoder, linear_loss=True), models.tokens()
    for as_dict in (False, True):
        options = {"use_cache": True, "output_hidden_states": True, "return_dict": as_dict}
        got, wanted = (each(**batch, **options)[:] for each in (twin, decoder))
        assert got[1] is None and list(map(type, got[2:])) == list(map(type, wanted[2:]))
        torch.testing.assert_close((got[0], got[-1]), (wanted[0], wanted[-1]), **NEAR)


def test_an_output_class_that_reads_its_logits_gets_them():
    class Scores:
        def __init__(self, logits):
            self.best = logits.argmax(-1)

    def forward(self, x, labels):
        logits = self.linear(x)
        loss = F.cross_entropy(logits, labels)
        return loss, blocks.Scores(logits=logits).best

    model, inputs = blocks.block(forward), (torch.randn(4, 6), torch.arange(4))
    with mock.patch.object(blocks, "Scores", Scores):
        compare.assert_same_step(model, compare.fused_copy(model, linear_loss=True), inputs)


def test_layers_that_differ_in_their_settings_still_share_a_class(references, launched):
    model = compare.shaken(models.decoder("SmolLM3", no_rope_layer_interval=2)(0.0))
    twin = compare.fused_copy(model)
    first, second = twin.model.layers
    assert all(type(a) is type(b) for a, b in zip(first.modules(), second.modules(), strict=True))
    compare.assert_same_step(model, twin, models.tokens())
    assert (launched["rotary"], launched["dropout_add_row_norm"]) == (1, 4)


def encoder_decoder(name, **sizes):
    config = getattr(transformers, f"{name}Config")(
        vocab_size=models.VOCABULARY, d_model=16, decoder_start_token_id=0, pad_token_id=1, **sizes
    )
    return getattr(transformers, f"{name}ForConditionalGeneration")(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()
    }
    model = encoder_decoder("Bart", dropout=0.0, **both)
    model.final_logits_bias.normal_()
    return model


HEADS = {
    "soft cap": lambda: models.decoder("Gemma2", head_dim=8, final_logit_softcapping=1.0)(0.0),
    "no cap": lambda: models.decoder("Gemma2", head_dim=8, final_logit_softcapping=None)(0.0),
    "divided": lambda: models.decoder("Granite", logits_scaling=3)(0.0),
    "multiplied": lambda: models.decoder("Cohere", logit_scale=0.3)(0.0),
    "T5": lambda: encoder_decoder("T5", d_kv=8, d_ff=16, num_layers=1, dropout_rate=0.0),
    "added bias": bart,
}


@pytest.mark.parametrize("name", HEADS)
def test_the_linear_loss_takes_in_what_follows_a_head(name, references):
    model, batch = compare.shaken(HEADS[name]()), models.tokens()
    twin = copy.deepcopy(model).eval()  # as `from_pretrained` gives it
    fusedopt.fuse(twin, linear_loss=True)
    wanted = loss_and_gradients(model, batch)[1]
    with mock.patch.object(losses, "linear_loss", wraps=losses.linear_loss) as spy:
        output, got = loss_and_gradients(twin.train(), batch)
    assert output.logits is None and spy.called
    torch.testing.assert_close(got, wanted, **NEAR)
    if name == "soft cap":
        torch.compiler.reset()
        twin.compile(backend="eager", fullgraph=True)
        output, got = loss_and_gradients(twin, batch)
        assert output.logits is None
        torch.testing.assert_close(got, wanted, **NEAR)


def test_a_cap_that_is_changed_or_removed_later_is_heeded(references):
    model = compare.shaken(HEADS["soft cap"]())
    twin, batch = compare.fused_copy(model, linear_loss=True), models.tokens()
    for cap in (0.5, None):
        model.config.final_logit_softcapping = twin.config.final_logit_softcapping = cap
        torch.testing.assert_close(twin(**batch).loss, model(**batch).loss, **NEAR)


@pytest.mark.parametrize("linear_loss", [False, True])
def test_the_token_accuracy_is_that_of_the_next_tokens(decoder, linear_loss):
    twin, batch = compare.fused_copy(decoder, linear_loss=linear_loss), models.tokens()
    labels = decoder(batch["input_ids"]).logits.argmax(-1).roll(1, 1)
    labels[0, 1:3], labels[1, 1] = -100, (labels[1, 1] + 1) % models.VOCABULARY
    accuracy = TokenAccuracy()
    for extra in ({}, {"num_items_in_batch": torch.tensor(7)}):
        with accuracy:
            loss = twin(batch["input_ids"], labels=labels, **extra).loss
        wanted = decoder(batch["input_ids"], labels=labels, **extra).loss
        torch.testing.assert_close(loss, wanted, **NEAR)
    twin(**batch)
    assert (accuracy.correct, accuracy.total, accuracy.compute()) == (14, 16, 7 / 8)


@pytest.mark.parametrize("linear_loss", [False, True])
def test_a_users_own_loss_function_gets_real_logits(decoder, linear_loss, references):
    twin, batch = compare.fused_copy(decoder, linear_loss=linear_loss), models.tokens()
    decoder.loss_function = twin.loss_function = lambda logits, labels, **_: logits.square().mean()
    torch.testing.assert_close(twin(**batch).loss, decoder(**batch).loss, **NEAR)


def test_a_patch_to_the_helper_of_transformers_losses_takes_effect(decoder, references):
    twin, batch = compare.fused_copy(decoder), models.tokens()
    with mock.patch("transformers.loss.loss_utils.fixed_cross_entropy", return_value=7):
        assert twin(**batch).loss == 7


def test_an_earlier_patch_that_reads_the_losss_keywords_takes_effect(decoder, references):
    def smoothed(source, target, num_items_in_batch=None, ignore_index=-100, **kwargs):
        total = F.cross_entropy(source, target, reduction="sum", **kwargs)
        return total / (num_items_in_batch or (target != ignore_index).sum())

    batch = models.tokens() | {"label_smoothing": 0.5}
    with mock.patch("transformers.loss.loss_utils.fixed_cross_entropy", smoothed):
        compare.assert_same_step(decoder, compare.fused_copy(decoder), batch)


@pytest.mark.parametrize("how", ["by name", "in place"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rotary_helper_that_is_defined_again_takes_effect(how, when, references, monkeypatch):
    def rotate_pairs(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    model, home = compare.shaken(FAMILIES["llama"].build(0.0)), transformers.models.llama
    twin = compare.fused_copy(model)
    if how == "by name":
        monkeypatch.setattr(home.modeling_llama, "rotate_half", rotate_pairs)
    else:
        monkeypatch.setattr(home.modeling_llama.rotate_half, "__code__", rotate_pairs.__code__)
    if when == "before":
        fusedopt.fuse(twin)
    compare.assert_same_step(model, twin, models.tokens())


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.criterion = nn.Linear(6, 5), nn.CrossEntropyLoss(torch.rand(5))

    def forward(self, x, labels):
        logits = self.head(x)
        smooth = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
        return smooth, self.criterion(logits, target=labels), logits


def test_any_models_cross_entropy_is_fused(device, kernels, launched):
    inputs = compare.moved((torch.randn(4, 6), torch.tensor([0, 4, -100, 2])), device)
    model = Classifier().to(device)
    compare.assert_as_accurate(model, inputs, twin=compare.fused_copy(model, linear_loss=True))
    assert launched["cross_entropy"] == 2


def test_an_odd_vocabulary_is_padded_for_the_matmul_alone(decoder, references):
    twin, batch = compare.fused_copy(decoder), models.tokens()
    with mock.patch.object(losses, "MANY_LOGITS", 0):
        compare.assert_as_accurate(decoder, batch, torch.bfloat16, twin)
        with torch.autocast("cpu"), compare.Calls(F.linear) as linear:
            logits = twin(**batch).logits
    assert len(linear.arguments[-1][1]) == 64
    assert logits.shape[-1] == models.VOCABULARY and logits.is_contiguous()


def test_generate_gives_the_same_tokens(decoder, device, kernels, launched):
    decoder, prompt = decoder.to(device).eval(), torch.tensor([[3, 1, 4], [1, 5, 9]], device=device)
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    twin = compare.fused_copy(decoder, linear_loss=True)
    assert torch.equal(twin.generate(prompt, **options), decoder.generate(prompt, **options))
    assert launched["dropout_add_row_norm"]


def test_hidden_states_and_attentions_are_still_collected(model, references):
    model.set_attn_implementation("eager")
    batch = models.tokens() | {"output_hidden_states": True, "output_attentions": True}
    twin = compare.fused_copy(model)
    compare.assert_same_step(model, twin, batch)
    assert len(twin(**batch).attentions) == 2


def test_cross_attention_between_an_add_and_its_norm_still_runs(references):
    config = FAMILIES["gpt2"].build(0.25).config
    config.add_cross_attention = True
    model = compare.shaken(transformers.GPT2LMHeadModel(config))
    batch = models.tokens() | {"encoder_hidden_states": torch.randn(2, 3, 16)}
    compare.assert_same_step(model, compare.fused_copy(model), batch)


def test_save_pretrained_writes_an_ordinary_model(model, tmp_path):
    twin = compare.fused_copy(model, linear_loss=True)
    assert inspect.signature(twin.forward) == inspect.signature(model.forward)
    twin.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(model).__name__]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_fused_blocks_once(
    model, reentrant, device, kernels, launched
):
    def norms():
        return launched["row_norm"] + launched["dropout_add_row_norm"]

    twin, batch = compare.fused_copy(model.to(device)), compare.moved(models.tokens(), device)
    wanted, once = loss_and_gradients(twin, batch)[1], norms()
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    launched.clear()
    torch.testing.assert_close(loss_and_gradients(twin, batch)[1], wanted, rtol=1e-5, atol=1e-6)
    assert once < norms() <= 2 * once


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("order", ["fuse first", "adapt first"])
def test_lora_adapters_train_alike(model, order, references, launched):
    peft = pytest.importorskip("peft")

    def adapted(base):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(base, config)

    if order == "fuse first":
        twin = adapted(compare.fused_copy(model))
    else:
        fusedopt.fuse(twin := adapted(copy.deepcopy(model)))
    model, batch = adapted(model), models.tokens()
    compare.assert_same_step(model, twin, batch)
    assert launched["dropout_add_row_norm"] and launched["cross_entropy"]
    assert launched["activation"] or model.config.model_type != "llama"
    compare.assert_same_step(model.merge_and_unload(), twin.merge_and_unload(), batch)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Mistral", {}), ("Qwen3", {"head_dim": 8}), ("Phi3", {}), ("Cohere", {}), ("Nemotron", {})],
)
def test_relatives_of_llama_compute_what_they_did(name, options, references, launched):
    model = compare.shaken(models.decoder(name, **options)(0.0))
    compare.assert_same_step(model, compare.fused_copy(model), models.tokens())
    assert launched["cross_entropy"] and (launched["activation"] or name == "Nemotron")
    assert launched["rotary"]


@pytest.mark.parametrize(
    ("change", "projections"),
    [
        (lambda attention: None, 1),
        (lambda attention: attention.key.register_forward_hook(lambda m, x, y: y * 2), 3),
        (lambda attention: attention.key.requires_grad_(False), 3),
        (lambda attention: setattr(attention.key, "bias", None), 3),
        (lambda attention: setattr(attention.config, "_attn_implementation", "eager"), 3),
    ],
    ids=["plain", "hook", "frozen", "no bias", "other attention"],
)
def test_berts_projections_are_one_matmul_when_they_can_be(change, projections, references):
    model = compare.shaken(models.bert(0.0))
    twin = compare.fused_copy(model)
    for each in (model, twin):
        change(attention := each.bert.encoder.layer[0].attention.self)
    compare.assert_same_step(model, twin, models.tokens())
    with compare.Calls(F.linear) as linear:
        attention(torch.randn(2, 6, 16))
    assert len(linear.arguments) == projections
