"""`fuse(model)`: finds chains of layers in a model's source, and runs each as one operator.

A *chain* is a run of statements, such as a norm, an add and a ReLU, that one kernel can replace.
`fuse` compiles an edited copy of each method that has one. On every call the copy evaluates the
chain's *guards* (the `conditions` of this package), which check what the analysis assumed, and
stores the outcome in a *flag*. If the flag is false, the original statements run.

Imports point one way: api > instances > planning > patterns > analysis > runtime.
"""
