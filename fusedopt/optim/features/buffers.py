"""A model's buffers, such as BatchNorm's statistics, under `ema_decay`."""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedopt.integrations import parallelism
from fusedopt.optim.options import EMA_BUFFERS
from fusedopt.optim.state import sharding
from fusedopt.runtime.compat.torch_buffers import Slot, persistent_buffers
from fusedopt.tracing.program import off_host

_Layout = list[tuple[dict[str, Any], str, int]]  # each buffer's slot and number of elements
_Key = tuple[int, str, int]
_FORGOTTEN = 0.01  # the share of the live statistics that may be left in those computed anew


def _keys(layout: _Layout) -> list[_Key]:
    return [(id(table), name, size) for table, name, size in layout]


def _parts(average: Tensor, keys: Sequence[_Key]) -> dict[_Key, Tensor]:
    return dict(zip(keys, average.split([size for *_, size in keys]), strict=True))


def _is_averaged(buffer: Tensor) -> bool:
    return not sharding.is_foreign(buffer) and buffer.is_floating_point() and buffer.itemsize > 1


def averaging_group(groups: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The group whose `ema_decay` the buffers follow: the first that has one."""
    for group in groups:
        if group.get("ema_decay") is not None:
            return group
    return None


class BufferAverage:
    """The average of a model's floating-point buffers, one after another in a flat tensor.

    It is NaN until it starts. It is kept in a parameter group, because torch's distributed
    checkpoints and wrappers carry nothing but the groups and each parameter's own state.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._slots: list[Slot] | None = None  # as of the last step: finding them is slow
        self._layout: _Layout | None = None  # of the group's average, as of the last `fit`

    def _find_slots(self) -> list[Slot]:
        slots = [slot for slot in persistent_buffers(self.model) if _is_averaged(slot[0][slot[1]])]
        if any(sharding.splits(table[name]) for table, name in slots):
            raise RuntimeError("ema_decay cannot average a buffer that is sharded over ranks")
        return slots

    def blank(self) -> Tensor | None:
        """An average that has not started, or None if the model has nothing to average."""
        buffers = [table[name] for table, name in self._find_slots()]
        if not (size := sum(buffer.numel() for buffer in buffers)):
            return None
        wide = any(buffer.dtype is torch.float64 for buffer in buffers)
        dtype = torch.float64 if wide else torch.float32
        with torch.inference_mode(False):
            return torch.full((size,), torch.nan, dtype=dtype, device=buffers[0].device)

    def search_again(self) -> None:
        """Have the next step look for buffers, since the model may have new layers."""
        self._slots = None

    def loaded(self) -> None:
        """Note that the group has a checkpoint's average, in the order of the model as it is."""
        self._slots = self._layout = None

    def fit(self, group: dict[str, Any]) -> list[Slot]:
        """Make the group's average fit the model as it is now. A new or resized buffer restarts."""
        slots, blank, average = self._find_slots(), self.blank(), group.get(EMA_BUFFERS)
        layout = [(table, name, table[name].numel()) for table, name in slots]
        before = _keys(layout if self._layout is None else self._layout)
        now, self._layout = _keys(layout), layout
        if before != now:
            self.search_again()
        if blank is None:
            group.pop(EMA_BUFFERS, None)
        elif average is None or average.is_meta or len(average) != sum(n for *_, n in before):
            group[EMA_BUFFERS] = blank
        else:
            with torch.inference_mode(False):
                average = average.to(blank)
                if before != now:
                    parts = _parts(blank, now) | _parts(average, before)
                    average = torch.cat([parts[key] for key in now])
            group[EMA_BUFFERS] = average
        return slots

    def _live(self, average: Tensor | None) -> Tensor | None:
        """The buffers as one flat tensor, or None if they no longer fit this average."""
        found = [table.get(name) for table, name in self._slots or ()]
        parts = [sharding.shard(buffer) for buffer in found if buffer is not None]
        if average is None or not parts or parts[0].device != (home := average.device):
            return None
        flat = [p if p.ndim == 1 and p.device == home else p.flatten().to(home) for p in parts]
        live = torch.cat(flat, out=average.new_empty(0))  # `out` keeps autocast out of it
        return live if live.shape == average.shape else None

    def update(self, group: dict[str, Any], stepped: Sequence[Tensor]) -> None:
        """Move the average towards the buffers, if each of these flags is true on its device."""
        if self._slots == []:
            return
        if (live := self._live(group.get(EMA_BUFFERS))) is None:
            self._slots = self.fit(group)
            if (live := self._live(group.get(EMA_BUFFERS))) is None:
                return
        average = group[EMA_BUFFERS]
        decay = group["ema_decay"]
        new = torch.lerp(average, live, 1 - (decay.to(live) if off_host(decay) else float(decay)))
        # Distributed checkpointing makes state by a step with lr=0, before any weights are loaded.
        if off_host(group["lr"]) or group["lr"] != 0:
            new = torch.where(new.isnan(), live, new)  # it starts here, or the buffer is infinite
        for flag in stepped:
            new = torch.where(flag.to(new.device), new, average)
        average.copy_(new)

    @torch.no_grad()
    def swap_in(self, group: dict[str, Any]) -> None:
        """Overwrite the buffers with their averages."""
        buffers = [sharding.shard(table[name]) for table, name in self.fit(group)]
        if EMA_BUFFERS in group:
            parts = group[EMA_BUFFERS].split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                average = part.view(buffer.shape).to(buffer)
                _write(buffer, torch.where(average.isnan(), buffer, average))


def _write(buffer: Tensor, value: Tensor) -> None:
    """A buffer may be an inference tensor, or an expanded one that takes no plain `copy_`."""
    first = tuple(slice(None if stride else 1) for stride in buffer.stride())
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        buffer[first] = value[first]


@contextlib.contextmanager
def restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put these modules' floating-point buffers and counters back after the block."""
    slots = [(table, name, table[name]) for m in modules for table, name in persistent_buffers(m)]
    kept = [
        (table, name, buffer, sharding.shard(buffer).detach().clone())
        for table, name, buffer in slots
        if _is_averaged(buffer) or (not sharding.is_foreign(buffer) and buffer.numel() == 1)
    ]
    try:
        yield
    finally:
        for table, name, buffer, value in kept:
            table[name] = buffer
            if sharding.shard(buffer).shape == value.shape:
                _write(sharding.shard(buffer), value)
            else:  # resized in place, as a quantization observer's are
                buffer.data = value


class NormsNearby:
    """The layers with running statistics, for an optimizer that was given no model."""

    def __init__(self) -> None:
        self._found: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._count: int | None = None  # of the parameters that were searched for

    def find(self, params: Collection[Tensor]) -> list[nn.Module]:
        """The norms in each module that has one of these parameters. Only one call searches."""
        if self._count != len(params):
            modules = [m for m in parallelism.instances(nn.Module) if hasattr(m, "training")]
            norms = {m for m in modules if vars(m).get("track_running_stats")}
            for module in modules if norms else ():
                # A norm with weights counts only if they are ours, which leaves out a teacher's.
                inside = norms.intersection(module.modules())
                own = [norm for norm in inside if norm is module or not list(norm.parameters())]
                if own and any(param in params for param in module.parameters()):
                    self._found.update(own)
            self._count = len(params)
        return list(self._found)


class _Refusal:
    """Hooks that make a norm raise, until passes in training mode have replaced its statistics."""

    def __init__(self, norm: nn.Module) -> None:
        self.kind, self.live_share = type(norm).__name__, 1.0
        self.hooks = (
            norm.register_forward_pre_hook(self.before_forward),
            norm.register_state_dict_pre_hook(self.refuse),
        )

    def refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"averaged weights would meet the live statistics of a {self.kind}. Give the "
            "optimizer the model in place of its parameters, or as `model=`, and it averages "
            "those too. Or call torch.optim.swa_utils.update_bn in this block first."
        )

    def __reduce__(self) -> NoReturn:
        """A copy or a pickle of the norm takes its hooks along, and so comes here."""
        self.refuse()

    def before_forward(self, norm: nn.Module, _: object) -> None:
        if not norm.training:
            self.refuse()
        count = int(getattr(norm, "num_batches_tracked", None) or 0)  # 0 after a reset
        momentum = getattr(norm, "momentum", None) if count else None
        self.live_share *= 1 - (1 / (count + 1) if momentum is None else momentum)
        if self.live_share < _FORGOTTEN:
            self.close()

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()


@contextlib.contextmanager
def live_statistics_refused(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Raise if a norm uses or saves its statistics before they are computed anew in the block."""
    with contextlib.ExitStack() as stack:
        if norms:  # code that was compiled before the hooks came would not call them
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for norm in norms:
            stack.callback(_Refusal(norm).close)
        yield
