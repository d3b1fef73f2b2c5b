"""`set_trainer_optimizer` under transformers' Trainer and TRL, against their own optimizers."""

import copy
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt.ops import lerp, sign

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore", "error:fusedopt cannot use")

STEPS = 4
# None is at its default, so that each shows if it is dropped.
SETTINGS = {
    "learning_rate": 0.02,
    "adam_beta1": 0.7,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.5,
    "max_grad_norm": 0.3,
    "warmup_steps": 1,
    "lr_scheduler_type": "cosine",
    "gradient_accumulation_steps": 2,
}


class Signum(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, exp_avg, *, lr=1e-4, betas=(0.9, 0.99)):
        return lr * sign(lerp(grad, exp_avg, betas[0])), lerp(grad, exp_avg, betas[1])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.hidden = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 10)

    def forward(self, tokens, labels):
        logits = self.head(self.norm(self.hidden(self.embedding(tokens))))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Its device and its precision are global."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def arguments_for(folder, cls=transformers.TrainingArguments, **changes):
    usual = {"max_steps": STEPS, "per_device_train_batch_size": 2, "logging_steps": 1}
    usual |= {"use_cpu": True, "optim": "adamw_torch", "save_strategy": "no", "disable_tqdm": True}
    arguments = cls(str(folder), report_to=[], **usual | SETTINGS | changes)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or two simulated GPUs would bring in DataParallel
    return arguments


def trainer_for(folder, cls=transformers.Trainer, extras=None, **changes):
    examples = [{"tokens": n % 10, "labels": n * n % 10} for n in range(32)]
    extras = {} if extras is None else extras
    model = None if "model_init" in extras else Net()
    return cls(model, arguments_for(folder, **changes), train_dataset=examples, **extras)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def train_with_no_clip_of_the_trainers(trainer, **options):
    refuse = mock.Mock(side_effect=AssertionError("the trainer made a pass over the gradients"))
    with (
        mock.patch.object(accelerate.Accelerator, "clip_grad_norm_", refuse),
        mock.patch.object(transformers.Trainer, "_mixed_mesh_grad_norm", refuse),
    ):
        trainer.train(**options)
    assert type(trainer.optimizer.optimizer).__module__.startswith(("fusedopt.", "tests."))


def assert_same_run(ours, theirs, tolerance=1e-5):
    assert len(logged(theirs, "grad_norm")) == STEPS
    for key in ("grad_norm", "learning_rate", "loss"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=10 * tolerance), key
    weights = (
        {
            n: p.full_tensor() if hasattr(p, "placements") else p
            for n, p in t.model.state_dict().items()
        }
        for t in (ours, theirs)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def both(folder, optimizer="AdamW", options=None, **changes):
    theirs = trainer_for(folder / "theirs", **changes)
    theirs.train()
    ours = trainer_for(folder / "ours", **changes)
    fusedopt.set_trainer_optimizer(ours, optimizer, **options or {})
    train_with_no_clip_of_the_trainers(ours)
    return ours, theirs


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        ("adamw", {}),
        (fusedopt.AdamW, {"max_grad_norm": 0}),
        ("SGD", {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"}),
        ("RMSprop", {"optim": "rmsprop", "optim_args": "eps=1e-2"}),
        ("Adagrad", {"optim": "adagrad"}),
    ],
)
def test_a_run_follows_the_trainers_own_optimizer(optimizer, changes, tmp_path):
    ours, theirs = both(tmp_path, optimizer, **changes)
    assert min(logged(theirs, "grad_norm")) > SETTINGS["max_grad_norm"]
    assert_same_run(ours, theirs)
    assert ours.args.to_dict() | {"output_dir": 0} == theirs.args.to_dict() | {"output_dir": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_fp16_skips_and_logs_an_overflow_as_the_trainer_does(optim, tmp_path):
    runs = []
    for fused in (False, True):
        trainer = trainer_for(tmp_path, use_cpu=False, fp16=True, optim=optim)
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=2.0**24, backoff_factor=2**-14)
        if fused:
            fusedopt.set_trainer_optimizer(trainer)
        train_with_no_clip_of_the_trainers(trainer) if fused else trainer.train()
        first = next(entry for entry in trainer.state.log_history if "grad_norm" in entry)
        assert not math.isfinite(first["grad_norm"])
        first["grad_norm"] = 0  # NaN or infinity
        runs.append(trainer)
    assert_same_run(*reversed(runs), tolerance=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("saver", ["ours", "theirs"])
def test_a_run_resumes_from_either_checkpoint(saver, tmp_path):
    _, theirs = both(tmp_path, save_strategy="steps", save_steps=2)
    resumed = trainer_for(tmp_path)
    fusedopt.set_trainer_optimizer(resumed)
    checkpoint = str(tmp_path / saver / "checkpoint-2")
    train_with_no_clip_of_the_trainers(resumed, resume_from_checkpoint=checkpoint)
    assert_same_run(resumed, theirs)


@pytest.mark.cpu_only
def test_each_trial_gets_a_new_optimizer_with_the_settings_of_its_time(tmp_path):
    ours, theirs = both(tmp_path, extras={"model_init": lambda: Net()})
    first = ours.optimizer
    for trainer in (ours, theirs):
        trainer.args.learning_rate, trainer.args.max_grad_norm = 0.005, 0.01
    theirs.train(), train_with_no_clip_of_the_trainers(ours)
    assert ours.optimizer is not first
    assert_same_run(ours, theirs)


@pytest.mark.cpu_only
def test_a_custom_rule_gets_the_settings_and_options_override_them(tmp_path):
    trainer = trainer_for(tmp_path, optim="adafactor", optim_args="state_dtype=float32")
    options = {"ema_decay": 0.5, "weight_decay": 0.25, "max_grad_norm": 2.0, "lr": 0.125}
    fusedopt.set_trainer_optimizer(trainer, Signum, **options)
    train_with_no_clip_of_the_trainers(trainer)
    decayed, others = trainer.optimizer.param_groups
    assert (decayed["weight_decay"], others["weight_decay"], others["initial_lr"]) == (
        0.25,
        0,
        0.125,
    )
    assert (decayed["betas"], decayed["state_dtype"]) == ((0.7, 0.9), torch.float32)
    assert [param.dim() for param in others["params"]] == [1] * 4
    assert trainer.optimizer.max_grad_norm == 2
    assert trainer.optimizer.ema_state_dict().keys() == trainer.model.state_dict().keys()
    assert (trainer.args.optim, trainer.args.weight_decay) == ("adafactor", 0.5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("name", "limit"), [("Lamb", 0.3), ("Lamb", 0), ("Lion", 0.3)])
def test_lamb_and_lion_follow_timms_under_the_trainer(name, limit, tmp_path):
    options = {"lr": 0.02, "betas": (0.7, 0.9)} | ({"eps": 1e-3} if name == "Lamb" else {})
    extras = {
        "optimizer_cls_and_kwargs": (getattr(pytest.importorskip("timm.optim"), name), options)
    }
    (theirs := trainer_for(tmp_path, extras=extras, max_grad_norm=limit)).train()
    fusedopt.set_trainer_optimizer(ours := trainer_for(tmp_path, max_grad_norm=limit), name)
    train_with_no_clip_of_the_trainers(ours)
    assert_same_run(ours, theirs)


@pytest.mark.cpu_only
def test_muon_splits_the_trainers_groups_and_resumes(tmp_path):
    whole, resumed = (trainer_for(tmp_path, save_strategy="steps", save_steps=2) for _ in range(2))
    for trainer, checkpoint in ((whole, None), (resumed, str(tmp_path / "checkpoint-2"))):
        fusedopt.set_trainer_optimizer(trainer, "Muon")
        train_with_no_clip_of_the_trainers(trainer, resume_from_checkpoint=checkpoint)
    assert_same_run(resumed, whole, tolerance=0)
    keys = "use_muon", "initial_lr", "weight_decay", "eps"
    groups = whole.optimizer.param_groups
    assert [(len(g["params"]), *(g.get(key, True) for key in keys)) for g in groups] == [
        (1, True, 0.02, 0.5, 1e-7),
        (2, False, 0.02, 0.5, 1e-3),
        (4, False, 0.02, 0, 1e-3),
    ]
    assert groups[1]["betas"] == (0.7, 0.9)


class SlowHead(transformers.Trainer):
    def create_optimizer(self, model=None):
        cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
        *body, weight, bias = self.model.parameters()
        groups = [{"params": body}, {"params": [weight, bias], "lr": 1e-3, "eps": 0.1}]
        self.optimizer = cls(groups, **options | {"weight_decay": 0.3})
        return self.optimizer


class ClipsByValue(transformers.Trainer):
    def _clip_grad_norm(self, model):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        return torch.tensor(1.0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("cls", [SlowHead, ClipsByValue])
def test_a_subclass_keeps_its_groups_and_its_clip(cls, tmp_path):
    assert_same_run(*both(tmp_path, cls=cls))


@pytest.mark.cpu_only
def test_callbacks_see_clipped_gradients_if_the_trainer_clips(tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    seen, trainer = [], trainer_for(tmp_path, extras={"callbacks": [Watch]})
    fusedopt.set_trainer_optimizer(trainer, "SGD")
    fusedopt.set_trainer_optimizer(trainer, trainer_clips=True)
    trainer.train()
    assert seen == pytest.approx([SETTINGS["max_grad_norm"]] * STEPS, rel=1e-4)
    assert type(trainer.optimizer.optimizer) is fusedopt.AdamW
    assert trainer.optimizer.max_grad_norm is None


@pytest.mark.cpu_only
def test_a_trainer_without_the_private_methods_clips_by_itself(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
    monkeypatch.setattr("fusedopt.runtime.fallback.REASONS", {})
    with pytest.warns(UserWarning, match="to clip within the step"):
        fusedopt.set_trainer_optimizer(trainer)
    assert type(trainer.create_optimizer()) is fusedopt.AdamW
    assert "_clip_grad_norm" not in vars(trainer)


@pytest.mark.cpu_only
def test_bad_input_is_explained_and_never_trains_with_torchs_optimizer(tmp_path):
    trainer = trainer_for(tmp_path)
    with pytest.raises(ValueError, match=r"no optimizer 'Adamax'. It has .*AdamW"):
        fusedopt.set_trainer_optimizer(trainer, "Adamax")
    with pytest.raises(TypeError, match="class or its name"):
        fusedopt.set_trainer_optimizer(trainer, torch.optim.AdamW)
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        fusedopt.set_trainer_optimizer(trainer.model)
    assert "create_optimizer" not in vars(trainer)
    fusedopt.set_trainer_optimizer(trainer, state_dtype="int4")
    for _ in range(2):
        with pytest.raises(ValueError, match="Invalid state_dtype"):
            trainer.train()
    taken = trainer_for(tmp_path, extras={"optimizer_cls_and_kwargs": (torch.optim.SGD, {})})
    with pytest.raises(ValueError, match="already has an optimizer"):
        fusedopt.set_trainer_optimizer(taken)


@pytest.mark.gpu
def test_ddp_and_fsdp2_follow_the_trainers_own_optimizer_and_resume(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = [sys.executable, "-m", "tests.integrations.trainer_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def tiny_language_model():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(["<eos>", *"abcdefg"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<eos>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<eos>", pad_token="<eos>"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config), tokenizer


@pytest.mark.cpu_only
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_follows_its_own_optimizer(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    start, tokenizer = tiny_language_model()
    texts = [f" {'abcdefg'[n % 7]} {'abcdefg'[n * n % 7]}" for n in range(16)]
    columns = (
        {"completion": texts} if method == "SFT" else {"chosen": texts, "rejected": texts[::-1]}
    )
    dataset = datasets.Dataset.from_dict({"prompt": ["a b"] * 16, **columns})

    def built():
        changes = {"bf16": False, "gradient_checkpointing": False, "max_grad_norm": 0.01}
        arguments = arguments_for(tmp_path, getattr(trl, f"{method}Config"), **changes)
        others = {"ref_model": copy.deepcopy(start)} if method == "DPO" else {}
        others |= {"args": arguments, "train_dataset": dataset, "processing_class": tokenizer}
        return getattr(trl, f"{method}Trainer")(copy.deepcopy(start), **others)

    (theirs := built()).train()
    fusedopt.set_trainer_optimizer(ours := built())
    train_with_no_clip_of_the_trainers(ours)
    assert_same_run(ours, theirs)
