"""Reads the optimizer checkpoints of apex, bitsandbytes and timm into torch's layout.

None of them names the optimizer that wrote it, so that is told from its keys and values. Nor do
they hold every option: apex keeps `adam_w_mode` and bitsandbytes `nesterov` outside the groups.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

Entries = dict[str, Any]  # one parameter's state, or one group

# bitsandbytes moves its tensors under this key as it saves, to hide them from FSDP.
_WRAPPED = "__bnb_optimizer_quant_state__"
# What bitsandbytes calls `state1` and `state2`.
_MOMENTS = {
    "Adam": ("exp_avg", "exp_avg_sq"),
    "Lion": ("exp_avg",),
    "SGD": ("momentum_buffer",),
    "RMSprop": ("square_avg",),
    "Adagrad": ("sum",),
}


def _refuse(source: str, reason: str) -> NoReturn:
    raise ValueError(f"cannot load this checkpoint of {source}: {reason}. Nothing was changed.")


def _check_class(source: str, kind: str, target: type) -> None:
    if kind not in (cls.__name__ for cls in target.__mro__):
        wanted = "fusedopt.Adam or AdamW" if kind == "Adam" else f"fusedopt.{kind}"
        _refuse(source, f"it is that library's {kind}, so it loads only into {wanted}")


def _bitsandbytes_options(group: Entries, two_moments: bool) -> tuple[str, Entries]:
    """Which optimizer wrote a group, and its own options. All keep theirs in `betas` and `eps`."""
    betas, eps = group["betas"], group["eps"]
    if len(betas) > 2:
        _refuse("bitsandbytes", "fusedopt has no AdEMAMix")
    if two_moments:  # its Adam decouples the decay, as its AdamW does
        return "Adam", {"betas": betas, "eps": eps, "decoupled_weight_decay": True}
    if not any(betas):
        return "Adagrad", {"eps": eps}
    if eps:
        return "RMSprop", {"alpha": betas[0], "eps": eps}
    return ("Lion", {"betas": betas}) if betas[1] else ("SGD", {"momentum": betas[0]})


def _from_bitsandbytes(
    groups: list[Entries], saved: Mapping[Any, Entries], target: type
) -> tuple[list[Entries], dict[Any, Entries]]:
    states = {key: entries | entries.get(_WRAPPED, {}) for key, entries in saved.items() if entries}
    if any("qmap1" in entries for entries in states.values()):
        _refuse(
            "bitsandbytes",
            "its state is in 8 bits, and only its 32-bit state loads. Resume from the weights "
            "alone with a new optimizer; state_dtype=torch.int8 is fusedopt's own 8-bit state",
        )
    if any("unorm_vec" in entries for entries in states.values()):
        _refuse("bitsandbytes", "fusedopt has no `max_unorm`, by which its LAMB and LARS step")
    two_moments = any("state2" in entries for entries in states.values())
    packed = "betas", "eps", "alpha", "t_alpha", "t_beta3"
    renamed = []
    for group in groups:
        kind, options = _bitsandbytes_options(group, two_moments)
        _check_class("bitsandbytes", kind, target)
        renamed.append({k: v for k, v in group.items() if k not in packed} | options)
    for key, entries in states.items():
        # `detach` drops the attributes that mark a paged tensor.
        moments = {name: entries[f"state{n}"].detach() for n, name in enumerate(_MOMENTS[kind], 1)}
        states[key] = moments if kind == "SGD" else {"step": entries["step"], **moments}
    return renamed, states


def _uncounted_kind(group: Entries, entries: Entries) -> str | None:
    """Which optimizer of apex's, or timm's LAMB, wrote this state with no step count in it."""
    if "step" in entries:
        return None
    if "sum" in entries and "lr_decay" not in group:
        return "Adagrad"
    if "exp_avg_sq" in entries and {"step", "bias_correction"} <= group.keys():
        return "Lamb" if "grad_averaging" in group else "Adam"
    return None


def _with_step_counts(
    groups: list[Entries], saved: Mapping[Any, Entries], kind: str
) -> tuple[list[Entries], dict[Any, Entries]]:
    """Give each parameter its group's count. apex's Adagrad has none, and its rule needs none."""
    states = {
        key: {"step": float(group.get("step", 0)), **saved[key]}
        for group in groups
        for key in group["params"]
        if saved.get(key)
    }
    # LAMB's limit is copied into each group, but read only from the constructor's argument.
    unused = "step", "max_grad_norm" if kind == "Lamb" else "bias_correction"
    renamed = [{k: v for k, v in group.items() if k not in unused} for group in groups]
    for new, group in zip(renamed, groups, strict=True):
        if kind == "Lamb" and "step" in group and states.keys().isdisjoint(group["params"]):
            new["step"] = float(group["step"])  # for the parameters that have yet to step
    return renamed, states


def _first_stepped(groups: list[Entries], states: Mapping[Any, Entries]) -> tuple[Entries, Entries]:
    """The group and the state of the first parameter that has any state, or two empty dicts."""
    for group in groups if states else ():
        for key in group["params"]:
            if entries := states.get(key):
                return group, entries
    return {}, {}


def translated(saved: Mapping[str, Any], target: type) -> dict[str, Any] | None:
    """Another library's checkpoint with torch's keys, or None if it is no such checkpoint.

    `target` is the class that loads it. Its groups hold only the options that the library saved.
    """
    groups, states = saved["param_groups"], saved["state"]
    group, entries = _first_stepped(groups, states)
    if not entries:
        return None
    if isinstance(entries.get("use_muon"), bool):
        _refuse("timm", "its Muon mixes two rules in a group, and splits a model in another way")
    # A custom rule may well call a moment `state1`, but then its step count is a tensor.
    from_bitsandbytes = _WRAPPED in entries or (
        "state1" in entries and "betas" in group and type(entries.get("step")) is int
    )
    if from_bitsandbytes:
        groups, states = _from_bitsandbytes(groups, states, target)
    elif kind := _uncounted_kind(group, entries):
        _check_class("apex or timm", kind, target)
        if kind == "Adam" and not all(group["bias_correction"] for group in groups):
            _refuse("apex", "it has bias_correction=False, and fusedopt's Adam always corrects")
        groups, states = _with_step_counts(groups, states, kind)
    else:
        return None
    return {**saved, "state": states, "param_groups": groups}
