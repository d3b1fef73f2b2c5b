"""`fuse(model)`: edits a model's methods so that they run on fused operators.

A *run* is the elementwise work between two heavy operations, with the norm beside it. `deferral`
finds runs as the model executes, and makes each one kernel. Attention and losses are matched in the
source: an edited method evaluates a pattern's *guards* (the `conditions` of this package) on every
call, and stores the outcome in a *flag*. If the flag is false, the original statements run.

Imports point one way: api > instances > planning > patterns > deferral > analysis > runtime.
"""
