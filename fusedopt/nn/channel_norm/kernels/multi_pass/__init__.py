"""The kernels that loop over a tensor of any size. Each direction is one kernel with three phases:

1. SUM: each program adds up its share of some lanes, and leaves partial results.
2. MERGE: those become the statistics. In a launch of its own, a program takes a few of them.
   Ahead of the pass, each takes those of its lanes, so several may store the same value. It
   reads only what it has stored itself, and only one of them updates a buffer.
3. PASS: each program writes the results for its share of the lanes.
The argument `phases` says which to run, so a tensor of any size needs the same two binaries.

The programs of a sum take turns along their lanes, so together they sweep the memory from start to
end. The pass then runs from end to start, and finds the first of its input still in L2.

Where the formula has a tensor for it anyway, the first sweep writes what the second would have to
recompute from several: forward the norm's argument, and backward the gradient at its result.
"""
