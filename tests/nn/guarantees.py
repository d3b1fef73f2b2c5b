"""What every layer promises. Subclass `Guarantees` as `Test...` and give it a `layers` table."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils import checkpoint, flop_counter

import fusedopt
from fusedopt.nn.core import custom_ops
from tests.nn import oracle
from tests.nn.oracle import as_tuple, assert_same_bits, needing_grad, outputs_and_grads


@dataclass
class Layer:
    function: Callable  # of the inputs
    inputs: Callable  # (rows, device) -> fp32 tensors; those that need gradients are leaves
    random: bool = False
    stateful: bool = False  # it writes to some inputs, which torch.func forbids


def assert_near(got, wanted):
    """For fp32 results of the same formula by other arithmetic."""
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


class Guarantees:
    layers: dict[str, Layer]

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("layer", self.layers.values(), ids=self.layers)

    @pytest.fixture
    def inputs(self, layer, device):
        return layer.inputs(5, device)

    def test_replay_gives_the_bits_of_the_first_call(self, layer, inputs, launcher):
        first, second = oracle.copies(inputs), oracle.copies(inputs)
        wanted = outputs_and_grads(layer.function, first)
        assert_same_bits(outputs_and_grads(layer.function, second), wanted)
        assert_same_bits(second, first)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_runs_without_autograd(self, layer, inputs, kernels, mode):
        torch.manual_seed(1)
        wanted = as_tuple(layer.function(*oracle.copies(inputs)))
        torch.manual_seed(1)
        with mode():
            got = as_tuple(layer.function(*inputs))
        assert not any(y.requires_grad for y in got)
        assert_same_bits(got, wanted)

    @pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
    def test_checkpointing_gives_the_same_gradients(self, layer, inputs, kernels, kind):
        def gradients(function):
            copies = oracle.copies(inputs)
            torch.manual_seed(1)
            outputs = as_tuple(function(*copies))
            torch.autograd.backward(outputs, oracle.upstream_for(outputs))
            return [leaf.grad for leaf in needing_grad(copies)]

        def checkpointed(*inputs):
            options = {"use_reentrant": kind == "reentrant"}
            if kind == "selective":
                options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts([])
            return checkpoint.checkpoint(layer.function, *inputs, **options)

        assert_same_bits(gradients(checkpointed), gradients(layer.function))

    def test_backward_writes_to_nothing_that_it_was_given(self, layer, inputs, kernels):
        outputs = as_tuple(layer.function(*inputs))
        upstream, leaves = oracle.upstream_for(outputs), needing_grad(inputs)
        before = oracle.copies([*inputs, *outputs, *upstream])
        first = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        assert_same_bits(torch.autograd.grad(outputs, leaves, upstream), first)
        assert_same_bits([*inputs, *outputs, *upstream], before)

    def test_upstream_gradients_and_saved_tensors_may_have_any_layout(self, layer, inputs, kernels):
        def with_gaps(tensor):
            return torch.stack([tensor, tensor], -1)[..., 1]

        def gradients(upstream_like, unpack=lambda saved: saved):
            torch.manual_seed(1)
            copies = oracle.copies(inputs)
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
                outputs = as_tuple(layer.function(*copies))
            upstream = [upstream_like(y) for y in outputs]
            return torch.autograd.grad(outputs, needing_grad(copies), upstream)

        wanted = gradients(torch.ones_like)
        assert_near(gradients(lambda y: y.new_ones(()).expand_as(y), with_gaps), wanted)

    def test_each_gradient_can_be_asked_for_alone(self, layer, inputs, kernels):
        outputs = as_tuple(layer.function(*inputs))
        upstream, leaves = oracle.upstream_for(outputs), needing_grad(inputs)
        wanted = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        for leaf, grad in zip(leaves, wanted, strict=True):
            assert_near(torch.autograd.grad(outputs, leaf, upstream, retain_graph=True)[0], grad)

    def test_double_backward_matches_finite_differences(self, layer, inputs, launcher):
        def penalty(inputs, create_graph):
            torch.manual_seed(1)
            outputs = as_tuple(layer.function(*inputs))
            loss = sum(
                (y + g).square().sum()
                for y, g in zip(outputs, oracle.upstream_for(outputs), strict=True)
            )
            grads = torch.autograd.grad(loss, needing_grad(inputs), create_graph=create_graph)
            return sum(grad.double().square().sum() for grad in grads)

        def moved(step):
            copies = oracle.copies(inputs)
            for leaf, direction in zip(needing_grad(copies), slopes, strict=True):
                leaf.data += step * direction / length
            return penalty(copies, False)

        copies = oracle.copies(inputs)
        differentiable = penalty(copies, True)
        slopes = torch.autograd.grad(differentiable, needing_grad(copies))
        length = torch.cat([slope.flatten() for slope in slopes]).norm().double()
        torch.testing.assert_close(differentiable, moved(0), rtol=1e-4, atol=0)
        torch.testing.assert_close((moved(1e-2) - moved(-1e-2)) / 2e-2, length, rtol=1e-2, atol=0)

    def test_batched_gradients_match_single_ones(self, layer, inputs, launcher):
        outputs = as_tuple(layer.function(*inputs))
        upstream, leaves = oracle.upstream_for(outputs), needing_grad(inputs)
        single = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        pairs = [torch.stack([grad, 2 * grad]) for grad in upstream]
        batched = torch.autograd.grad(outputs, leaves, pairs, is_grads_batched=True)
        assert_near(list(batched), [torch.stack([grad, 2 * grad]) for grad in single])

    def test_transforms_and_forward_mode_give_the_references_results(self, layer, inputs, launcher):
        if layer.stateful:
            pytest.skip("torch.func forbids writing to a captured tensor")
        x = inputs[0].detach()

        def total(x):
            return sum(y.sin().sum() for y in as_tuple(layer.function(x, *inputs[1:])))

        def transformed():
            torch.manual_seed(1)
            grads = torch.func.vmap(torch.func.grad(total), randomness="same")(torch.stack([x, -x]))
            with forward_ad.dual_level():
                slope = forward_ad.unpack_dual(total(forward_ad.make_dual(x, x.cos()))).tangent
            return grads, slope

        got = transformed()
        with fusedopt.use_backend("torch"):
            assert_near(got, transformed())

    def test_compiles_once_for_all_row_counts(self, layer, device, kernels):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(layer.function, fullgraph=True, dynamic=True, backend=counter)
        for call, rows in enumerate([11, 13]):
            inputs = layer.inputs(rows, device)
            copies = oracle.copies(inputs)
            with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
                got = outputs_and_grads(compiled, copies)
            assert_near(got, outputs_and_grads(layer.function, inputs))
            assert_near(copies, list(inputs))
        assert "torch.ops.fusedopt" in counter.graphs[-1].code

    def test_passes_opcheck(self, layer, inputs, kernels):
        with (
            mock.patch.object(custom_ops, "call", wraps=custom_ops.call) as spy,
            flop_counter.FlopCounterMode(display=False),
        ):
            layer.function(*inputs)
        operator, options, values = spy.call_args.args
        seed = torch.tensor([7], device=values[0].device) if layer.random else None
        arguments = custom_ops.arguments_of(options, oracle.copies(values), seed)
        torch.library.opcheck(operator.custom_op, tuple(arguments))

    def test_meta_and_float64_tensors_take_the_reference(self, layer, inputs, kernels):
        wanted = [y.shape for y in as_tuple(layer.function(*oracle.copies(inputs)))]
        on_meta = as_tuple(layer.function(*(t.to("meta") for t in inputs)))
        doubles = as_tuple(layer.function(*oracle.copies(inputs, torch.float64)))
        assert [y.shape for y in on_meta] == [y.shape for y in doubles] == wanted
        assert all(y.dtype == torch.float64 for y in doubles)

    @pytest.mark.gpu
    def test_a_captured_graph_replays_on_new_data(self, layer, inputs, launcher):
        def step():
            outputs = as_tuple(layer.function(*inputs))
            upstream = [y.detach().cos() for y in outputs]
            grads = torch.autograd.grad(outputs, needing_grad(inputs), upstream)
            return [*(y.detach() for y in outputs), *grads]

        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            captured = step()
        inputs[0].data.mul_(0.5)
        torch.manual_seed(3)
        graph.replay()
        first = oracle.copies(captured)
        graph.replay()
        assert all(map(torch.equal, first, captured)) != layer.random
        torch.manual_seed(3)
        assert_same_bits(first, step())

    @pytest.mark.gpu
    def test_runs_on_a_side_stream_of_a_gpu_that_is_not_current(self, layer, inputs, launcher):
        other = torch.device("cuda", torch.cuda.device_count() - 1)
        moved = [t.detach().to(other).requires_grad_(t.requires_grad) for t in inputs]
        wanted = outputs_and_grads(layer.function, oracle.copies(moved))
        torch.cuda.synchronize(other)
        with torch.cuda.stream(torch.cuda.Stream(other)), torch.cuda.device(0):
            with torch.cuda.device(other):
                torch.cuda._sleep(10**8)  # a launch on another stream would overtake the copies
            got = outputs_and_grads(layer.function, oracle.copies(moved))
        torch.cuda.synchronize(other)
        assert_same_bits(got, wanted)
