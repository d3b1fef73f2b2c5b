"""A whole fused training step in a CUDA graph: python examples/cuda_graph.py [--short]

A small model waits on the host, which launches hundreds of kernels a step. A graph launches them
all at once. Forward, backward, the clip and the update are captured together, since none of them
synchronizes. Dropout draws new masks on every replay.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fusedopt

VOCABULARY, LENGTH, BATCH, WIDTH = 64, 16, 32, 64
WARM_UP = 3
Step = Callable[[], Tensor]


class Speller(nn.Module):
    """Learns the token that follows each token in the alphabet."""

    def __init__(self) -> None:
        super().__init__()
        layers = (
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2)
        )
        self.embedding, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(tokens)))
        return nn.functional.cross_entropy(
            logits.flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY
        )


def captured(step: Step) -> Step:
    """`step` as one launch. It first takes `WARM_UP` real steps."""
    # Kernels are compiled and the optimizer makes its state here; a capture allows neither.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP):
            step()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    replay.__wrapped__ = step  # the graph holds addresses, so this keeps their tensors alive
    return replay


def train(steps: int, device: str, in_graph: bool) -> list[float]:
    torch.manual_seed(0)
    model = Speller().to(device)
    print(fusedopt.fuse(model))
    # A replay reads the same addresses every time, so whatever changes must live in a tensor:
    # the batch, and a learning rate that follows a schedule.
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
    rate = torch.tensor(3e-3, device=device)
    optimizer = fusedopt.AdamW(model.parameters(), rate, max_grad_norm=1.0, capturable=in_graph)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run, losses = captured(step) if in_graph else step, []
    for _ in range(steps):
        tokens.copy_(torch.randint_like(tokens, VOCABULARY))
        losses.append(run().clone())  # each replay overwrites the loss
        schedule.step()
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="train for 20 steps, not 300")
    steps, on_gpu = 20 if parser.parse_args().short else 300, torch.cuda.is_available()
    losses = train(steps, "cuda" if on_gpu else "cpu", in_graph=on_gpu)
    how = "in a CUDA graph" if on_gpu else "eagerly, since there is no GPU for a CUDA graph"
    print(f"Ran {steps} steps {how}. Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
