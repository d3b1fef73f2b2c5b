"""What rewritten code calls on every forward pass: guards and fused operators."""
