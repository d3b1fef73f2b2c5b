"""Runs a traced elementwise program over many tensors. Knows no optimizer and no format."""
