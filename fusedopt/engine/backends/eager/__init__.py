"""A traced program as PyTorch calls, for any device and any layout."""
