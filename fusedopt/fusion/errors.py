"""The exception by which any part of `fuse` declines a module."""


class CannotFuse(Exception):
    """A module or method that cannot be rewritten safely. The message goes into the report."""
