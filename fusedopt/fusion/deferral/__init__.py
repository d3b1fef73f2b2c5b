"""The general pattern: elementwise work is deferred, and joined to the norm beside it.

`source` makes a copy of a function in which every call and operator goes through a `Tape`. The
tape records the operations that it knows, follows the call into plain children and small helpers,
and computes all that is pending before any other code runs. So no other code can see a stand-in,
write to an operand, or change autocast, the grad mode or the stream while an operation waits.

What was recorded is a small graph. It is split into formulas once, and the program that runs them
is cached with the sequence of operations, which holds types and ranks but no batch size.
"""
