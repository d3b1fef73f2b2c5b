"""What happens between the two passes of a rule that calls `ops.orthogonalize`."""
