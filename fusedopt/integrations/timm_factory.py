"""Puts the fused optimizers in timm's registry, and moves timm's clip into their step.

timm's factory keeps only what follows a name's last underscore, so "fusedopt_adamw" would give
torch's AdamW. Our names have a dot, which fails loudly until they are registered. The factory is
wrapped so that other spellings find them too, and so that they get the model.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedopt.integrations.chosen_class import ChosenClass
from fusedopt.integrations.deferred_clip import DeferredClip

_PACKAGE = "fusedopt"
# Where timm's Muon has other defaults than torch's. They decide what a learning rate means.
_MUON = {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
_MUON |= {"adamw_betas": (0.9, 0.95), "adamw_eps": 1e-7}
_registered: dict[str, ChosenClass] = {}  # by the name in timm's registry


def _identities(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}


def _stepped_by(optimizer: Any) -> set[int]:
    return _identities(param for group in optimizer.param_groups for param in group["params"])


class _Clip(DeferredClip):
    """A deferred clip that is done at once if some other optimizer steps these gradients first.

    timm's clip is not told the optimizer, so the one that it is left to may be out of use.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.owner = weakref.ref(optimizer)
        self.params: list[Tensor] = []
        self.watch: Any = None
        optimizer.register_step_pre_hook(self._stop_watching)

    def defer(self, params: list[Tensor], limit: float) -> None:
        self.params, self.limit = params, limit
        self.watch = self.watch or register_optimizer_step_pre_hook(self._before_any_step)

    def _before_any_step(self, optimizer: Any, *_: object) -> None:
        inner = getattr(optimizer, "_base_optimizer", optimizer)  # within timm's Lookahead
        if self.limit is None or inner is self.owner():
            return
        if _stepped_by(optimizer) & _identities(self.params):
            nn.utils.clip_grad_norm_(self.params, self.limit)
            self.params, self.limit = [], None

    def _stop_watching(self, *_: object) -> None:
        if self.watch:
            self.watch.remove()
        self.params, self.watch = [], None


_clips: weakref.WeakKeyDictionary[Any, _Clip] = weakref.WeakKeyDictionary()


def _dispatch_clip_grad(
    parameters: Any, value: float, mode: str = "norm", norm_type: float = 2.0
) -> None:
    """timm's function, except that a fused optimizer of just these gradients clips in its step."""
    from timm.utils.clip_grad import dispatch_clip_grad

    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if mode == "norm" and norm_type == 2 and value > 0 and (clipped := _identities(params)):
        for optimizer, clip in reversed(list(_clips.items())):
            if _stepped_by(optimizer) == clipped:
                return clip.defer(params, value)
    dispatch_clip_grad(params, value, mode, norm_type)


def _registry() -> Any:
    from timm.optim._optim_factory import default_registry

    return default_registry


def _hybrid_groups(params: Any, has_model: bool) -> list[dict[str, Any]]:
    """timm marks AdamW's groups by `use_fallback`. With no model, its Muon goes by the shapes."""
    params = list(params)
    groups = []
    for group in params if params and isinstance(params[0], dict) else [{"params": params}]:
        if group.get("use_fallback"):
            groups.append({**group, "use_muon": False})
        elif has_model or "use_muon" in group:
            groups.append(group)
        else:
            held = [group["params"]] if isinstance(group["params"], Tensor) else [*group["params"]]
            for use_muon in (True, False):
                if part := [param for param in held if _is_matrix(param) == use_muon]:
                    flatten = {"flatten": True} if use_muon else {}
                    groups.append({**group, "params": part, "use_muon": use_muon, **flatten})
    return groups


def _is_matrix(entry: Tensor | tuple[str, Tensor]) -> bool:
    """A position embedding or a depthwise filter is none: one of its first two sizes is 1."""
    param = entry[1] if isinstance(entry, tuple) else entry
    return param.dim() > 1 and min(param.shape[:2]) > 1


def _create_optimizer(model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
    """The registry's method. timm still makes the groups and chooses the arguments."""
    registry = _registry()
    before, ours, after = opt.lower().partition(_PACKAGE)
    if not ours:
        return type(registry).create_optimizer(registry, model_or_params, opt, *args, **kwargs)
    if (name := f"{_PACKAGE}.{after.lstrip('._-')}") not in _registered:
        raise ValueError(
            f"fusedopt has no optimizer {opt!r}. It has {', '.join(sorted(_registered))}. Pass a "
            "class of your own to register_with_timm."
        )
    chosen = _registered[name]
    model = model_or_params if isinstance(model_or_params, nn.Module) else None

    def build(params: Any, **options: Any) -> Any:
        options.pop("foreach", None)  # it changes nothing, and a custom class does not take it
        adams = {key: options.pop(key) for key in options.keys() & {"betas", "eps"}}
        if chosen.is_hybrid:
            params = _hybrid_groups(params, options.get("model", model) is not None)
        optimizer = chosen.make(params, model, options | chosen.renamed(adams))
        _clips[optimizer] = _Clip(optimizer)
        return optimizer

    # A registry of one, whose "class" can see the model.
    scratch = type(registry)()
    scratch.register(
        dataclasses.replace(registry.get_optimizer_info(name), name=_PACKAGE, opt_class=build)
    )
    return scratch.create_optimizer(model_or_params, before + _PACKAGE, *args, **kwargs)


def _namesakes(chosen: ChosenClass) -> dict[str, Any]:
    """timm's entries for the class that this one stands in for, such as "lamb" and "lambc"."""
    import timm.optim

    registry, title = _registry(), chosen.cls.__name__
    theirs, extra = getattr(timm.optim, title, None), _MUON if chosen.is_hybrid else {}
    infos = {name: registry.get_optimizer_info(name) for name in registry.list_optimizers()}
    return {
        name: dataclasses.replace(info, defaults=extra | (info.defaults or {}))
        for name, info in infos.items()
        if info.opt_class is theirs and set(info.defaults or ()) <= chosen.keywords.keys()
    }


def _own_entry(chosen: ChosenClass) -> dict[str, Any]:
    import timm.optim

    name, keywords = chosen.cls.__name__.lower(), chosen.keywords
    info = timm.optim.OptimInfo(
        name,
        chosen.cls,
        has_eps="eps" in keywords,
        has_momentum="momentum" in keywords,
        has_betas="betas" in keywords or chosen.is_hybrid,
    )
    return {name: info}


def _add(chosen: ChosenClass, entries: Mapping[str, Any], replace: bool) -> None:
    for short, info in entries.items():
        name, description = f"{_PACKAGE}.{short}", f"{chosen.cls.__name__}, fused by fusedopt"
        if name not in _registered or (replace and _registered[name].cls is not chosen.cls):
            _registered[name] = chosen
            _registry().register(
                dataclasses.replace(info, name=name, opt_class=chosen.cls, description=description)
            )


def register(built_in: Iterable[ChosenClass], custom: Iterable[ChosenClass]) -> None:
    """Register ours under timm's names for them, if it has any. A user's class wins its name."""
    import timm.utils

    for chosen in custom:
        _add(chosen, _own_entry(chosen), replace=True)
    for chosen in built_in:
        _add(chosen, _namesakes(chosen) or _own_entry(chosen), replace=False)
    _registry().create_optimizer = _create_optimizer
    # The train script looks in the first module, and the loss scalers in the second.
    timm.utils.dispatch_clip_grad = timm.utils.cuda.dispatch_clip_grad = _dispatch_clip_grad
