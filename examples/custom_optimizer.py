"""Lion as a fused optimizer: a rule of three lines gets every back end and every option.

The rule is from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).
"""

import torch

import fusedopt
from fusedopt.ops import Value, lerp, sign


class Lion(fusedopt.Optimizer):
    @staticmethod
    def rule(
        grad: Value, exp_avg: Value, *, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99)
    ) -> tuple[Value, Value]:
        """Step by the sign of a running mean. Returns the step, then the new moment."""
        beta1, beta2 = betas
        return lr * sign(lerp(grad, exp_avg, beta1)), lerp(grad, exp_avg, beta2)


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    layers = torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = Lion(
        model.parameters(),
        lr=1e-3,
        weight_decay=0.1,
        decoupled_weight_decay=True,
        max_grad_norm=1.0,
        state_dtype=torch.int8,
    )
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
