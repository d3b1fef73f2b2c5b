"""One description of a channel-norm call, from which come its inputs, our call and torch's."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F

from fusedopt.nn import functional
from fusedopt.nn.channel_norm import tiling
from fusedopt.nn.channel_norm.operator import CHANNEL_NORM
from fusedopt.nn.channel_norm.tiling import multi_pass
from fusedopt.nn.core.activations import Activation, activate
from tests.nn import oracle


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@contextlib.contextmanager
def in_several_passes(launches=3):
    """Send small tensors down the path of those that do not fit on chip.

    With `launches=1` it takes as few as it can, and with 2 it leaves the merge to the pass.
    """
    limits = {"MERGES_FOR_A_LAUNCH": 0 if launches == 3 else 2**20}
    if launches > 1:
        limits["_holds_whole_statistics"] = lambda _: False
    with (
        mock.patch.object(tiling, "on_chip", return_value=None),
        mock.patch.multiple(multi_pass, **limits),
        mock.patch.object(CHANNEL_NORM, "calls", {}),
    ):
        yield


@dataclass(frozen=True)
class Case:
    norm: str | int  # "batch", "instance", or a number of groups
    shape: tuple[int, ...]
    last: bool = False  # channels-last
    activation: Activation = None
    residual: torch.dtype | None = None
    p: float = 0.0
    dtype: torch.dtype = torch.float32
    parameters: torch.dtype = torch.float32
    weight: bool = True
    bias: bool = True
    tracked: bool = True
    training: bool = True
    mean: float = 0.5
    std: float = 2.0
    contiguous_rival: bool = True  # torch sums less accurately in channels-last

    def __str__(self):
        changed = [
            f"{k}={getattr(v, '__name__', v)}"
            for k, v in vars(self).items()
            if getattr(Case, k, v) != v
        ]
        return "-".join([str(self.norm), "x".join(map(str, self.shape)), *changed])

    def inputs(self, device):
        """x, weight, bias, residual, running mean and running variance."""

        def full_size(dtype, mean=0.0, std=1.0):
            values = oracle.randn(*self.shape, device=device, dtype=dtype, mean=mean, std=std)
            return channels_last(values.detach()).requires_grad_() if self.last else values

        def vector(mean=0.0, std=1.0):
            size, dtype = self.shape[1], self.parameters
            return oracle.randn(size, device=device, dtype=dtype, mean=mean, std=std)

        tracked = self.tracked and isinstance(self.norm, str)
        return [
            full_size(self.dtype, self.mean, self.std),
            vector() if self.weight else None,
            vector() if self.bias else None,
            full_size(self.residual) if self.residual else None,
            vector(self.mean, self.std).detach() if tracked else None,
            vector().detach().abs() + 0.5 if tracked else None,
        ]

    def norm_by(self, library, x, weight, bias, mean, variance, **fusions):
        if isinstance(self.norm, int):
            return library.group_norm(x, self.norm, weight, bias, **fusions)
        norm = library.batch_norm if self.norm == "batch" else library.instance_norm
        return norm(x, mean, variance, weight, bias, self.training, 0.3, **fusions)

    def ours(self, x, weight, bias, residual, mean, variance):
        fusions = {"residual": residual, "activation": self.activation, "dropout_p": self.p}
        return self.norm_by(functional, x, weight, bias, mean, variance, **fusions)

    def theirs(self, *inputs, noise=None):
        """torch on contiguous data, in at least fp32 and rounded once: the strictest baseline."""
        wide = [t if t is None or t.dtype == torch.float64 else t.float() for t in inputs]
        x, weight, bias, residual, mean, variance = wide
        if weight is None and bias is not None:  # some of torch's backward kernels need both
            weight = torch.ones_like(bias)
        y = self.norm_by(
            F, x.contiguous() if self.contiguous_rival else x, weight, bias, mean, variance
        )
        y = activate(y if residual is None else y + residual, self.activation)
        for buffer, updated in zip(inputs[4:], (mean, variance), strict=True):
            if buffer is not updated:
                buffer.copy_(updated)
        dtype = inputs[0].dtype
        dtype = dtype if residual is None else torch.promote_types(dtype, inputs[3].dtype)
        # Contiguous upstream gradients too, or torch's backward changes kernel.
        return (y if noise is None else y * noise.to(y.dtype)).to(dtype).contiguous()

    def check(self, device, inputs=None):
        """Outputs, gradients and buffers match float64 torch. Returns the first two."""
        inputs = inputs or self.inputs(device)
        noise = oracle.dropout_noise(inputs[0], self.p) if self.p else None
        baseline, exact = oracle.copies(inputs), oracle.copies(inputs, torch.float64)
        got = oracle.assert_matches(self.ours, lambda *i: self.theirs(*i, noise=noise), *inputs)
        self.theirs(*baseline), self.theirs(*exact)
        for buffers in zip(inputs[4:], exact[4:], baseline[4:], strict=True):
            if buffers[0] is not None:
                oracle.assert_close(*buffers, name="running statistic")
        return got
