"""Dropout and gated activations."""
