"""Reads a method's source: what its names mean, where its values go, and how to edit it."""
