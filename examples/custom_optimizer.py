"""LARS as a fused optimizer: a rule of a few lines gets every back end and every option.

The rule is from You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks" (2017).
"""

import torch

import fusedopt
from fusedopt.ops import Value, norm, where


class LARS(fusedopt.Optimizer):
    @staticmethod
    def rule(
        grad: Value,
        velocity: Value,
        *,
        lr: float = 1.0,
        momentum: float = 0.9,
        trust: float = 1e-3,
        weight: Value,
    ) -> tuple[Value, Value]:
        """Scale the gradient to a share of the weight's norm. Returns the step and the moment."""
        adapts = (norm(weight) > 0) & (norm(grad) > 0)
        ratio = where(adapts, trust * norm(weight) / norm(grad), 1.0)
        velocity = momentum * velocity + ratio * grad
        return lr * velocity, velocity


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    layers = torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = LARS(model, lr=2.0, weight_decay=1e-4, max_grad_norm=1.0, state_dtype=torch.int8)
    print(optimizer.explain())
    for step in range(301):
        x = torch.randn(128, 64, device=device)
        loss = (model(x) - x[:, :4].sum(1, keepdim=True).tanh()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:3}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
