"""The channel norms inside formulas: prologues, broadcast operands and several outputs."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn.channel_norm import modules, operator
from fusedopt.nn.channel_norm.norm import ChannelNorm
from fusedopt.runtime.replay.plan import Gpu, Run
from fusedopt.tracing.formula import normalized, trace
from tests.nn import oracle
from tests.nn.channel_norm.cases import channels_last, in_several_passes
from tests.nn.guarantees import Guarantees, Layer, assert_near
from tests.nn.oracle import randn, strides_that_matter

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def twice(y):
    return y, y


def pre_activation(norm, x, branch):
    stream = x + branch
    return F.relu(norm(stream)), stream


# A function of the norm and its operands, and a letter for each operand after the first: whole,
# for each channel, sample, both or position, a 0-d tensor, and a number.
FORMULAS = {
    "two consumers": (lambda norm, x, r: twice(F.relu(norm(x) + r)), "w"),
    "convolution bias": (lambda norm, x, bias: F.hardswish(norm(x + bias)), "c"),
    "activation first": (lambda norm, x, bias: norm(F.relu(x + bias)), "c"),
    "time embedding": (lambda norm, x, time: F.silu(norm(x + time)), "b"),
    "scale and shift": (lambda norm, x, scale, shift: F.silu(norm(x) * (1 + scale) + shift), "bb"),
    "layer scale": (lambda norm, x, gamma, mask, r: r + norm(x) * gamma * mask, "csw"),
    "relu6": (lambda norm, x, r: F.relu6(4 * norm(x) + r), "w"),
    "pre-activation": (pre_activation, "w"),
    "sum": (lambda norm, x, r: norm(x + r), "w"),
    "both sides": (
        lambda norm, x, a, beta: norm(torch.tanh(x * a)) * torch.sigmoid(x) * (1 - beta),
        "0n",
    ),
    "divided": (lambda norm, x, d: norm(x / d.exp().log1p()) / d.square().add(1), "w"),
    "by position": (lambda norm, x, gate: norm(x) * gate, "p"),
}


@dataclass(frozen=True)
class Case:
    name: str
    norm: str | int  # "batch", "frozen", "instance", or a number of groups
    shape: tuple[int, ...]
    last: bool = False
    dtype: torch.dtype = F32

    def __str__(self):
        return "-".join(map(str, vars(self).values())).replace(" ", "")

    def inputs(self, device):
        """The weight, the bias and the operands."""
        samples, channels, *positions = self.shape
        ones = [1] * len(positions)
        shapes = {"c": (channels, *ones), "s": (samples, 1, *ones), "b": (samples, channels, *ones)}
        shapes |= {"w": self.shape, "p": (samples, 1, *positions), "0": ()}

        def operand(letter):
            if letter == "n":
                return 0.999
            values = randn(*shapes[letter] or (1,), device=device, dtype=self.dtype, mean=0.5)
            values = values.detach().view(shapes[letter])
            return (
                channels_last(values) if self.last and letter == "w" else values
            ).requires_grad_()

        parameters = [randn(channels, device=device) for _ in range(2)]
        return [*parameters, *map(operand, "w" + FORMULAS[self.name][1])]

    def _arguments(self, weight, bias):
        """The name of torch's function, and what it takes after the input."""
        if isinstance(self.norm, int):
            return "group", (self.norm, weight, bias)
        if self.norm == "frozen":
            return "batch", (
                torch.full_like(bias, 0.5).detach(),
                torch.full_like(bias, 2.0).detach(),
                weight,
                bias,
            )
        return self.norm, (None, None, weight, bias, True)

    @property
    def formula(self):
        function, letters = FORMULAS[self.name]
        return trace(lambda *operands: function(normalized, *operands), 1 + len(letters))

    def ours(self, weight, bias, *operands, formula=None):
        kind, arguments = self._arguments(weight, bias)
        norm = getattr(ChannelNorm, kind)(*arguments)
        return tuple(operator.apply(formula or self.formula, norm, *operands))

    def theirs(self, weight, bias, *operands):
        """In at least fp32, and rounded once."""
        kind, arguments = self._arguments(weight, bias)
        wide = [t.to(weight.dtype) if torch.is_tensor(t) else t for t in operands]

        def norm(x):
            return getattr(F, f"{kind}_norm")(x.contiguous(), *arguments)

        outputs = oracle.as_tuple(FORMULAS[self.name][0](norm, *wide))
        return tuple(y.to(operands[0].dtype).contiguous().clone() for y in outputs)

    def check(self, device, inputs=None):
        """Returns the names of the kernels that were recorded."""
        inputs = inputs or self.inputs(device)
        with (
            mock.patch.object(operator.CHANNEL_NORM, "calls", {}),
            mock.patch.object(Run, "launch", autospec=True, side_effect=Run.launch) as spy,
        ):
            y, *_ = oracle.assert_matches(self.ours, self.theirs, *inputs)
        assert strides_that_matter(y) == strides_that_matter(inputs[2])
        return [call.args[1].fn.__name__ for call in spy.call_args_list]


PLANAR, ROWS = (3, 8, 7, 7), (3, 24, 2, 4)  # the first is ragged
ONE_PASS = [
    Case("two consumers", "batch", (3, 64, 2, 4), True),
    Case("activation first", "instance", PLANAR),
    Case("time embedding", 2, PLANAR),
    Case("scale and shift", 3, ROWS, True),
    Case("layer scale", "instance", PLANAR),
    Case("relu6", 2, PLANAR),
    Case("pre-activation", "batch", (3, 2, 16, 17)),
    Case("divided", 2, PLANAR),
]
SEVERAL_PASSES = [
    Case("sum", "batch", ROWS, True),
    Case("two consumers", "batch", ROWS, True, BF16),
    Case("activation first", "batch", PLANAR),
    Case("time embedding", 2, (3, 6, 5, 7), True),
    Case("layer scale", "batch", ROWS, True),
    Case("layer scale", "frozen", PLANAR),
    Case("pre-activation", 2, PLANAR),
    Case("both sides", "batch", ROWS, True),
]


@pytest.mark.parametrize("case", ONE_PASS, ids=str)
def test_a_formula_matches_torch_in_one_pass(bounds_checked, device, case):
    assert sum(name.endswith("_backward") for name in case.check(device)) == 1


@pytest.mark.parametrize("case", SEVERAL_PASSES, ids=str)
def test_a_formula_matches_torch_in_several_passes(bounds_checked, device, case):
    with in_several_passes():
        assert "multi_pass_backward" in case.check(device)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_matches_torch_on_a_cpu(name):
    Case(name, 2, PLANAR).check("cpu")


@pytest.mark.parametrize(
    "case",
    [
        Case("time embedding", 1, (2, 6, 72, 72), dtype=BF16),
        Case("two consumers", "instance", (1, 2, 151, 153)),
        Case("scale and shift", 2, (2, 40, 30, 31), True, F16),
    ],
    ids=str,
)
def test_groups_that_outgrow_the_registers_take_one_launch(bounds_checked, device, case):
    assert {"single_pass_forward", "single_pass_backward"} <= set(case.check(device))


@pytest.mark.parametrize(
    "case",
    [
        Case("convolution bias", 2, (21, 16, 7, 7)),
        Case("relu6", 3, (70, 12, 6, 6)),
        Case("convolution bias", 2, (5, 6, 5, 5), dtype=BF16),
    ],
    ids=str,
)
def test_groups_of_small_maps_go_down_the_batch(bounds_checked, device, case):
    with mock.patch("fusedopt.nn.core.operator.gpu_of", return_value=Gpu(1, 48 * 1024)):
        assert {"small_maps_forward", "small_maps_backward"} <= set(case.check(device))


def test_an_operand_that_varies_by_position_leaves_the_norm_on_its_kernels(kernels, device):
    assert "small_maps_backward" in Case("by position", 2, PLANAR).check(device)


@pytest.mark.parametrize(
    "split", [lambda both: both.chunk(2, 1), lambda both: (both[:, ::2], both[:, 1::2])]
)
def test_broadcast_operands_may_have_gaps(kernels, device, split):
    case = ONE_PASS[3]
    *inputs, _, _ = case.inputs(device)
    oracle.assert_matches(
        lambda *given: case.ours(*given[:3], *split(given[3])),
        lambda *given: case.theirs(*given[:3], *split(given[3])),
        *inputs,
        randn(3, 48, 1, 1, device=device),
    )


def test_a_residual_on_the_left_decides_the_layout(kernels, device):
    case = Case("layer scale", "batch", ROWS, True)
    *inputs, residual = case.inputs(device)
    residual = residual.detach().contiguous().requires_grad_()
    with in_several_passes():
        assert oracle.assert_matches(case.ours, case.theirs, *inputs, residual)[0].is_contiguous()


@pytest.mark.parametrize("case", [ONE_PASS[0], ONE_PASS[6]], ids=str)
def test_a_second_output_may_be_the_only_one_used(kernels, device, case):
    weight, bias, *operands = case.inputs(device)
    parameters = weight.detach(), bias.detach()
    oracle.assert_matches(
        lambda *inputs: case.ours(*inputs)[1],
        lambda *inputs: case.theirs(*inputs)[1],
        *parameters,
        *operands,
    )


def test_a_mask_may_be_boolean(kernels, device):
    case = ONE_PASS[4]
    inputs = case.inputs(device)
    inputs[4] = torch.tensor([True, False, True], device=device).view(3, 1, 1, 1)
    got, wanted = (oracle.outputs_and_grads(f, inputs) for f in (case.ours, case.theirs))
    assert_near(got, wanted)


@pytest.mark.parametrize(
    ("case", "bits"),
    [(ONE_PASS[0], 33), (ONE_PASS[5], 33), (ONE_PASS[6], 32), (SEVERAL_PASSES[0], 32)],
    ids=str,
)
def test_backward_keeps_one_tensor_and_at_most_a_bit(kernels, device, case, bits):
    inputs, saved = case.inputs(device), []
    with (
        in_several_passes() if case in SEVERAL_PASSES else contextlib.nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
    ):
        case.ours(*inputs)
    large = [tensor for tensor in saved if tensor.dim() > 2 or tensor.dtype == torch.uint8]
    assert 8 * sum(tensor.nbytes for tensor in large) == bits * inputs[2].numel()


@pytest.mark.cpu_only
def test_a_module_sees_the_shape_of_its_argument():
    norm, x, batch = torch.nn.InstanceNorm1d(4), torch.randn(4, 6), torch.randn(3, 4, 6)
    formula = Case("sum", "instance", ()).formula
    for operands in (x, batch), (batch, x), (x, x.cos()):
        torch.testing.assert_close(modules.apply(formula, norm, *operands)[0], norm(sum(operands)))
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        modules.apply(formula, torch.nn.BatchNorm1d(4), batch, batch[None])


def layer(case) -> Layer:
    formula = case.formula

    def inputs(rows, device):
        weight, bias, x, *others = Case(
            case.name, case.norm, (rows, *case.shape[1:]), case.last
        ).inputs(device)
        return [x, weight, bias, *others]

    def function(x, weight, bias, *others):
        return case.ours(weight, bias, x, *others, formula=formula)

    return Layer(function, inputs)


class TestFormulas(Guarantees):
    layers = {  # noqa: RUF012
        "scale and shift": layer(ONE_PASS[3]),
        "sum": layer(Case("sum", 3, ROWS, True)),
    }
