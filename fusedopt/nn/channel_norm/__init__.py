"""BatchNorm, GroupNorm and InstanceNorm."""
