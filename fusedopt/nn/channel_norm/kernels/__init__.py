"""The kernels of BatchNorm, GroupNorm and InstanceNorm, which differ only in what shares a mean.

Forward: 1. take the mean and the variance of each statistic's elements, and update any buffers;
         2. write `dropout(activation((x - mean) * rstd * weight + bias + residual))`.
Backward, with `g` the gradient before the epilogue and `normed = (x - mean) * rstd`:
         1. sum `g` and `g * normed` by channel, which gives the bias's and the weight's gradients;
         2. average both sums, weighted, over each statistic's elements, into `a` and `b`;
         3. write the input's gradient, `rstd * (weight * g - a - normed * b)`.
`single_pass` does a whole direction in one kernel, where a statistic's elements fit in registers.
Otherwise `multi_pass` writes partial sums, `merge` combines them, and `multi_pass` reads again.

`lanes` finds a program's elements in either layout, and `elements` has the arithmetic on them.
`tiling.py` in the parent package defines lanes and tiles.
"""
