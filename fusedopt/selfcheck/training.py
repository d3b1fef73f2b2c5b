"""Checks of a whole training step: a fused model, and the same in a CUDA graph."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt
from fusedopt.selfcheck import compare
from fusedopt.selfcheck.compare import CheckFailed, expect_close, layer_backend, on_kernels, randn
from fusedopt.selfcheck.layers import CLASSES, DROP, MATRIX, ROWS, WIDTH
from fusedopt.selfcheck.optimizers import EPS, SETTINGS

OPERATORS = "dropout_add_row_norm", "cross_entropy"
STEPS, PRECISION = 3, compare.precision(torch.float32)


class Block(nn.Module):
    """A transformer's feed-forward block with a head, in plain torch."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        hidden = self.norm(x + F.silu(self.gate(x)) * self.up(x))
        return F.cross_entropy(self.head(hidden), labels)


def _models(device: torch.device) -> tuple[nn.Module, nn.Module]:
    """A fused model on the device, and its unfused twin in float64."""
    exact = Block()
    model = copy.deepcopy(exact).to(device)
    if "" not in (report := fusedopt.fuse(model)).fused:
        raise CheckFailed(f"the model was left as it was: {report.left['']}")
    return model, exact.double()


def _batch() -> tuple[Tensor, Tensor]:
    return randn(*MATRIX), torch.randint(CLASSES, (ROWS,))


def _loss_and_gradients(model: nn.Module, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
    loss, (names, weights) = model(x, labels), zip(*model.named_parameters(), strict=True)
    grads = zip(names, torch.autograd.grad(loss, weights), strict=True)
    return {"the loss": loss} | {f"the gradient of {name}": grad for name, grad in grads}


def fused_model(device: torch.device) -> str:
    (model, exact), (x, labels) = _models(device), _batch()
    with on_kernels(device, *OPERATORS):
        got = _loss_and_gradients(model, x.to(device), labels.to(device))
    expect_close(got, _loss_and_gradients(exact, x.double(), labels), PRECISION)
    return layer_backend(device)


def cuda_graph(device: torch.device) -> str:
    """Replays of forward, backward, the clip and the update train as torch does, on new batches."""
    (model, exact), batches = _models(device), [_batch() for _ in range(STEPS)]
    arguments = SETTINGS | EPS
    optimizer = fusedopt.AdamW(model.parameters(), **arguments, max_grad_norm=1.0, capturable=True)
    x, labels = (tensor.to(device) for tensor in batches[0])
    ones = torch.ones_like(x, requires_grad=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        model(x, labels).backward()
        optimizer.step()
        return fusedopt.nn.functional.dropout(ones, DROP).detach()

    graph, stream, masks = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), []
    stream.wait_stream(torch.cuda.current_stream(device))
    with on_kernels(device, *OPERATORS, "dropout"), torch.cuda.stream(stream):
        step()  # compiles the kernels and makes the state, which a capture does not allow
        with torch.cuda.graph(graph, stream=stream):
            mask = step()
        for batch in batches[1:]:
            x.copy_(batch[0]), labels.copy_(batch[1])
            graph.replay()
            masks.append(mask.clone())
    stream.synchronize()
    if torch.equal(*masks):
        raise CheckFailed("dropout drew the same mask in two replays")

    reference = torch.optim.AdamW(exact.parameters(), **arguments)
    for inputs, targets in batches:
        reference.zero_grad()
        exact(inputs.double(), targets).backward()
        norm = nn.utils.clip_grad_norm_(exact.parameters(), 1.0)
        reference.step()
    name = "the last gradients' norm"  # the clip hides a wrong scale from the weights
    assert optimizer.grad_norm is not None
    got, wanted = model.state_dict(), exact.state_dict()
    expect_close(got | {name: optimizer.grad_norm}, wanted | {name: norm}, STEPS * PRECISION)
    return layer_backend(device)
