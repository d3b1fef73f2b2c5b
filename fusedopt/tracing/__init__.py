"""The elementwise language in which rules are written, and the programs traced from it."""
