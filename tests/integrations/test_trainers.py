"""A fused model and a ready-made optimizer under Trainer, Accelerate and Lightning, with resume."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import fusedopt
from tests.fusion import compare, models

STEPS, CLIP = 4, 0.5
# Adam divides by the gradient's size, so the default would blow rounding noise up to whole steps.
OPTIONS = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore")]


def examples():
    ids = torch.randint(models.VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.masked_fill(row % 5 == 0, -100)} for row in ids]


def with_trainer(model, make_optimizer, torch_clips, folder, resume):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=CLIP * torch_clips,
        save_steps=STEPS // 2,
        report_to=[],
        disable_tqdm=True,
    )
    arguments._n_gpu = 1  # under DataParallel, Trainer resumes only the first GPU's generator
    optimizers = make_optimizer(model.parameters()), None
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples(), optimizers=optimizers
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{STEPS // 2}"))


def with_accelerate(model, make_optimizer, torch_clips, folder, resume):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, schedule, batches = accelerator.prepare(
        model, optimizer, schedule, DataLoader(examples(), 4, generator=torch.Generator())
    )
    if resume:
        accelerator.load_state(folder)
    for number, batch in enumerate(batches):
        if resume and number < STEPS // 2:
            continue
        accelerator.backward(model(**batch).loss)
        if torch_clips:
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if number + 1 == STEPS // 2:
            accelerator.save_state(folder, safe_serialization=False)


def with_lightning(model, make_optimizer, torch_clips, folder, resume):
    lightning = pytest.importorskip("lightning.pytorch")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, number):
            torch.manual_seed(self.global_step)  # Lightning's checkpoints hold no random state
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = make_optimizer(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        gradient_clip_val=CLIP if torch_clips else None,
        callbacks=[lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    path = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(Task(), DataLoader(examples(), 8), ckpt_path=path)


@pytest.fixture(params=[with_trainer, with_accelerate, with_lightning])
def framework(request):
    return request.param


def fused_optimizer(**options):
    return lambda parameters: fusedopt.AdamW(parameters, **OPTIONS, **options)


def weights(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("framework_clips", [False, True], ids=["our clip", "their clip"])
def test_training_follows_torch(framework, framework_clips, tmp_path, launched):
    start = compare.shaken(models.FAMILIES["llama"].build(0.0))
    model, twin = copy.deepcopy(start), compare.fused_copy(start, linear_loss=framework_clips)
    framework(model, lambda p: torch.optim.AdamW(p, **OPTIONS), True, tmp_path / "torch", False)
    assert not launched
    ours = fused_optimizer(max_grad_norm=None if framework_clips else CLIP)
    framework(twin, ours, framework_clips, tmp_path / "ours", False)
    assert launched["dropout_add_row_norm"] >= 2 * STEPS
    assert (weights(model)["lm_head.weight"] - start.lm_head.weight).abs().max() > 1e-2
    torch.testing.assert_close(weights(twin), weights(model), rtol=0, atol=1e-5)


def test_a_resumed_run_equals_an_unbroken_one(framework, tmp_path, launched):
    unbroken, resumed = (compare.fused_copy(models.gpt2(0.25)) for _ in range(2))
    ours = fused_optimizer(max_grad_norm=CLIP, state_dtype=torch.bfloat16)
    framework(unbroken, ours, False, tmp_path, False)
    whole = launched.pop("dropout_add_row_norm")
    framework(resumed, ours, False, tmp_path, True)
    assert launched["dropout_add_row_norm"] * 2 == whole
    # On a GPU, torch's attention and embedding add their gradients in no fixed order.
    tolerance = 1e-4 if torch.cuda.is_available() else 0
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=tolerance)


def test_accelerates_wrapper_reaches_the_optimizers_own_attributes():
    accelerator = pytest.importorskip("accelerate").Accelerator()
    model = torch.nn.Linear(4, 1, bias=False)
    ours, theirs = fusedopt.SGD(model, lr=1.0, ema_decay=0.5), torch.optim.SGD(model.parameters())
    model, ours, theirs = accelerator.prepare(model, ours, theirs)
    before = model.weight.detach().clone()
    ours.max_grad_norm, model.weight.grad = 1.0, torch.full_like(before, 10)
    ours.step()
    assert ours.grad_norm == 20 and ours.optimizer.max_grad_norm == 1
    torch.testing.assert_close(model.weight.detach(), before - 0.5)
    torch.testing.assert_close(ours.ema_state_dict()["weight"], before - 0.25)
    assert not hasattr(theirs, "max_grad_norm")
    theirs.max_grad_norm = 2.0
    assert theirs.max_grad_norm == 2 and not hasattr(theirs.optimizer, "max_grad_norm")
