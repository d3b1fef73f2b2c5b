"""The kernels of BatchNorm, GroupNorm and InstanceNorm, which differ only in what shares a mean.

Forward: 1. compute the norm's argument `z` by the formula's prologue;
         2. take the mean and the variance of each statistic's elements, and update any buffers;
         3. write the formula's epilogue of `(z - mean) * rstd * weight + bias`.
Backward, with `g` the gradient at the norm's result and `normed = (z - mean) * rstd`:
         1. sum `g` and `g * normed` by channel, which gives the bias's and the weight's gradients;
         2. average both sums, weighted, over each statistic's elements, into `a` and `b`;
         3. take `rstd * (weight * g - a - normed * b)` back through the prologue.
`single_pass` does a whole direction in one visit, where a group's elements stay on chip, and
`small_maps` does so for groups of short contiguous maps, or in two if they are large. Otherwise,
and for every batch norm, `multi_pass` writes partial sums, combines them by the functions in
`merge`, and reads again.

`lanes` finds a program's elements in either layout, and `elements` has the arithmetic on them.
`tiling/geometry.py` in the parent package defines lanes and tiles.
"""
