"""Channels-last max pooling."""
