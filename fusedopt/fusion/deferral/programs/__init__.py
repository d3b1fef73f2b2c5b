"""Turns a recorded graph into a program: `simplifying`, then `grouping`, then `building`."""
