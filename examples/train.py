"""Train a language model twice, with plain torch and with fusedopt, and compare the two runs.

By default a small Llama learns the bytes of Python's reference manual, and nothing is downloaded.
Both runs start from the same weights and see the same batches. Each name after `--optimizer` gets
such a pair of runs, and all go into one plot.
"""

import argparse
import copy
import gc
import itertools
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import fusedopt

MANUAL = " ".join(" ".join(topics.values()).split())
TOLERANCE = 0.02  # on the mean loss of each tenth of the run: 2% of the perplexity
BF16_NOISE = 0.3  # three times what bf16 changes one token's loss by, in distilgpt2

# Each optimizer's learning rate as a multiple of AdamW's, and the options that both runs give it.
OPTIMIZERS: dict[str, tuple[float, dict[str, Any]]] = {
    "AdamW": (1, {}),
    "Adam": (1, {}),
    "Muon": (5, {"adjust_lr_fn": "match_rms_adamw"}),  # one rate then suits its AdamW part too
    "Lamb": (5, {}),
    "Lion": (0.2, {}),
    "SGD": (100, {}),
    "Momentum": (30, {"momentum": 0.9}),
    "NAG": (30, {"momentum": 0.9, "nesterov": True}),
    "Adagrad": (5, {}),
    "Adadelta": (500, {}),
    "RMSprop": (0.3, {}),
}


@dataclass
class Run:
    losses: Tensor
    seconds: Tensor
    peak_bytes: int = 0


def plain_optimizers(model: Any, name: str, lr: float) -> list[torch.optim.Optimizer]:
    """The same optimizer without fusedopt: torch's, or timm's where torch has none."""
    options, params = OPTIMIZERS[name][1], list(model.parameters())
    if name in ("Lamb", "Lion"):
        import timm.optim

        return [getattr(timm.optim, name)(params, lr, **options)]
    if name == "Muon":  # torch's takes only matrices, so the rest need an AdamW of their own
        ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        outer = {module.weight for module in (*ends, model.get_output_embeddings())}
        hidden = dict.fromkeys(param for param in params if param.dim() == 2 and param not in outer)
        muon = torch.optim.Muon(list(hidden), lr, **options)
        rest, decay = [p for p in params if p not in hidden], muon.defaults["weight_decay"]
        return [muon, torch.optim.AdamW(rest, lr, weight_decay=decay, fused=True)]
    cls = torch.optim.SGD if name in ("Momentum", "NAG") else getattr(torch.optim, name)
    quickest = {"fused": True} if issubclass(cls, torch.optim.Adam | torch.optim.SGD) else {}
    return [cls(params, lr, **options, **quickest)]


def train(start: nn.Module, batches: Tensor, lr: float, fused: bool, name: str) -> Run:
    device, label = batches.device, "fusedopt" if fused else "torch"
    model, bf16 = copy.deepcopy(start).to(device).train(), uses_bf16(device)
    cls, options = getattr(fusedopt, name), OPTIMIZERS[name][1]

    if fused:  # These two lines are all that changes, and the clip moves into the optimizer.
        fusedopt.fuse(model, linear_loss=True)
        optimizers = [cls(model, lr, fused=True, max_grad_norm=1.0, **options)]
    else:
        optimizers = plain_optimizers(model, name, lr)

    steps, losses, seconds = len(batches), [], []
    cosine = transformers.get_cosine_schedule_with_warmup
    schedules = [cosine(optimizer, steps // 10, steps) for optimizer in optimizers]
    for batch in tqdm(batches, desc=f"{name}, {label}", unit="step", leave=False, disable=None):
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        if not fused:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
        losses.append(loss.item())
    return Run(torch.tensor(losses), torch.tensor(seconds))


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def load(name: str | None, text: str) -> tuple[nn.Module, Tensor]:
    """A new small model or a pretrained one, and the text as its tokens."""
    if name is None:
        config = transformers.LlamaConfig(
            vocab_size=256,
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=4,
            num_attention_heads=4,
        )
        return transformers.LlamaForCausalLM(config), torch.tensor(list(text.encode()))
    config = transformers.AutoConfig.from_pretrained(name)
    # Dropout is turned off: fused dropout draws other masks, which would part the curves.
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and type(v) is float})
    # Without `use_kernels=False`, transformers may download kernels in place of torch's layers.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype="float32", use_kernels=False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, torch.tensor(tokenizer(text, verbose=False).input_ids)


def measure(start: nn.Module, batches: Tensor, lr: float, fused: bool, name: str) -> Run:
    """`train`, with the most memory that this run's tensors took at one time."""
    gc.collect()  # so that nothing of the other run is counted
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        run = train(start, batches, lr, fused, name)
        return Run(run.losses, run.seconds, torch.cuda.max_memory_allocated())
    # On a CPU only the profiler sees each allocation. It is slow, so it gets two steps of its own.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints its own progress
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        train(start, batches[:2], lr, fused, name)
        gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
    run = train(start, batches, lr, fused, name)
    return Run(run.losses, run.seconds, max(itertools.accumulate(size for _, size in changes)))


def report(name: str, theirs: Run, ours: Run, allowed: float, simulated: bool) -> bool:
    """Print the table, and return whether the curves agree."""
    rows, gaps = {name: ["torch", "fusedopt"]}, []
    for steps in torch.arange(len(ours.losses)).chunk(10):
        means = [run.losses[steps].mean() for run in (theirs, ours)]
        rows[f"loss, steps {steps[0] + 1}-{steps[-1] + 1}"] = [f"{mean:.4f}" for mean in means]
        gaps.append(abs(means[0] - means[1]))
    rows["median step"] = [  # the first step compiles kernels
        "not timed" if simulated else f"{run.seconds[1:].median() * 1e3:.1f} ms"
        for run in (theirs, ours)
    ]
    rows["peak tensor memory"] = [f"{run.peak_bytes / 2**20:.1f} MiB" for run in (theirs, ours)]
    for title, (left, right) in rows.items():
        print(f"{title:22}{left:>12}{right:>12}")
    gap = torch.stack(gaps).max().item()
    verdict = "agree" if gap <= allowed else "DO NOT AGREE"
    print(f"The loss curves {verdict}: the largest gap is {gap:.4f}, and {allowed:.3f} is allowed.")
    return gap <= allowed


def plot(runs: dict[str, tuple[Run, Run]], path: Path) -> None:
    """Each optimizer has a colour: a wide pale line for torch's run, and a thin one for ours."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    for number, (name, (theirs, ours)) in enumerate(runs.items()):
        steps, color = range(1, len(ours.losses) + 1), f"C{number}"
        curves.plot(steps, theirs.losses, color, alpha=0.3, linewidth=3.5, label=f"{name}, torch")
        curves.plot(steps, ours.losses, color, linewidth=1, label=f"{name}, fusedopt")
        gap.plot(steps, ours.losses - theirs.losses, color, linewidth=1)
    curves.set(ylabel="training loss")
    curves.legend()
    gap.set(xlabel="step", ylabel="fusedopt - torch")
    figure.savefig(path, format="png")


def optimizer_name(text: str) -> str:
    """The name as fusedopt spells it, from any case."""
    return next((name for name in OPTIMIZERS if name.lower() == text.lower()), text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument(
        "--optimizer", nargs="+", type=optimizer_name, choices=OPTIMIZERS, default=["AdamW"]
    )
    parser.add_argument("--lr", type=float, help="default: a usual one for each optimizer")
    parser.add_argument("--model", help="fine-tune this model from Hugging Face, or from a folder")
    parser.add_argument("--text", type=Path, help="train on this UTF-8 file")
    parser.add_argument("--steps", type=int, help="default: 300, or 20 with --model")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in each sequence")
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--plot", type=Path, default="train.png", help="where to save the PNG")
    args = parser.parse_args()
    steps, adamw_lr = (300, 1e-3) if args.model is None else (20, 5e-5)
    steps = steps if args.steps is None else args.steps
    if steps < 2 or args.length < 2 or args.batch_size < 1:
        parser.error("--steps and --length must be at least 2, and --batch-size at least 1")
    if args.lr is not None and not args.lr > 0:
        parser.error(f"--lr must be above 0, but got {args.lr}")
    if args.plot.is_dir() or not args.plot.parent.is_dir():
        parser.error(f"--plot must name a file in a folder that exists, but got {args.plot}")

    torch.manual_seed(0)
    try:
        text = args.text.read_text("utf-8") if args.text else MANUAL
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    try:
        model, tokens = load(args.model, text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model!r} as a causal language model: {error}")
    if args.length > (most := getattr(model.config, "max_position_embeddings", args.length)):
        parser.error(f"--length is {args.length}, but the model takes at most {most} tokens")
    if args.length > len(tokens):
        parser.error(f"--length is {args.length}, but the text has only {len(tokens)} tokens")
    windows = tokens.unfold(0, args.length, 1)
    batches = windows[torch.randint(len(windows), (steps, args.batch_size))].to(args.device)

    where = torch.cuda.get_device_name() if batches.is_cuda else "CPU"
    print(f"Training {model.num_parameters():,} parameters on the {where}")
    noise = BF16_NOISE / batches.chunk(10)[-1].numel() ** 0.5 if uses_bf16(batches.device) else 0
    runs, agree = {}, True
    for name in args.optimizer:
        lr = args.lr or adamw_lr * OPTIMIZERS[name][0]
        theirs, ours = (measure(model, batches, lr, fused, name) for fused in (False, True))
        agree &= report(name, theirs, ours, TOLERANCE + noise, where.startswith("Simulated"))
        runs[name] = theirs, ours
    if not batches.is_cuda:
        print("On a CPU most layers stay torch's own, so expect little difference in speed.")
    plot(runs, args.plot)
    print(f"Saved {args.plot}")
    if not agree:
        sys.exit(1)


if __name__ == "__main__":
    main()
