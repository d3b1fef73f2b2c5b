"""Runs a model's own rotary embedding on the kernel, however the model writes it.

The analysis of the source only knows that some statements look like a rotation and have no side
effects. Which elements pair up, and where their angles lie, depends on shapes that only a call has.
So for each new layout of its arguments, a site (`sites`) records the statements' operators
(`recording`), reads the rotation off the elements that they combine (`terms`, `fitting`), and
keeps a short list of calls that gives the same results (`recipes`).
"""
