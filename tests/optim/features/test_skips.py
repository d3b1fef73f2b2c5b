"""Steps that `max_grad_norm` skips are reported, and no step waits for that."""

import pytest
import torch

import fusedopt
from fusedopt.optim.features import skips
from tests.optim import harness as h
from tests.optim.step.test_devices import waits_are_errors


def clipping(**options):
    weight = torch.zeros(3, device=h.DEVICE)
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], **options)
    optimizer.max_grad_norm = 1.0
    return weight, optimizer


def steps(optimizer, count, gradient):
    (weight,) = h.held(optimizer)
    weight.grad.fill_(gradient)
    for _ in range(count):
        optimizer.step()
        weight.cpu()  # a loop that prints its loss


@pytest.mark.filterwarnings("error:the optimizer skipped")
def test_the_first_skip_warns_and_only_a_long_run_raises(backend):
    weight, optimizer = clipping()
    steps(optimizer, 2, 1)
    with pytest.warns(UserWarning, match="skipped a step") as caught:
        steps(optimizer, 1, torch.nan), steps(optimizer, 1, 1)
    assert len(caught) == 1
    steps(optimizer, skips.LONG_RUN - 1, torch.inf), steps(optimizer, 1, 1)
    steps(optimizer, skips.LONG_RUN - 1 + skips.LAG * weight.is_cuda, torch.nan)
    with pytest.raises(RuntimeError, match="skipped 100 steps in a row"):
        optimizer.step()
    before = weight.clone()
    steps(optimizer, 2, 1)
    assert (weight < before).all()


@pytest.mark.filterwarnings("error:the optimizer skipped")
def test_a_scaler_explains_its_overflows(walker):
    weight, optimizer = clipping(fused=True)
    optimizer.found_inf = torch.ones((), device=h.DEVICE)
    steps(optimizer, skips.LONG_RUN + skips.LAG + 1, torch.inf)
    optimizer.found_inf.zero_()
    with pytest.warns(UserWarning, match="skipped a step"):
        steps(optimizer, 2, 3e38)  # finite, but its norm is not
    assert not weight.any()


@pytest.mark.gpu
def test_no_skipped_step_waits(gpu_backend):
    weight, optimizer = clipping()
    weight.grad.fill_(torch.nan)
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(RuntimeError, match="in a row"):
        for _ in range(skips.LONG_RUN + skips.LAG):
            with waits_are_errors():
                optimizer.step()
            weight.cpu()


@pytest.mark.gpu
def test_a_graphs_skips_are_reported_by_the_next_eager_step(gpu_backend):
    weight, optimizer = clipping(capturable=True)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    weight.grad.fill_(torch.nan)
    for _ in range(skips.LONG_RUN + skips.LAG):
        graph.replay()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # an error here would break the capture
        optimizer.step()
    with pytest.raises(RuntimeError, match="in a row"):
        optimizer.step()
