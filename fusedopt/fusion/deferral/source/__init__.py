"""Rewrites a function so that it runs on a tape."""
