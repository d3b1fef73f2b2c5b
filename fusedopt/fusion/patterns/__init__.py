"""What is fused."""
