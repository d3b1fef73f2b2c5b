"""Cross-entropy, alone or with the linear layer before it."""
