"""What all layers share: the operator base, autograd, `torch.library`, numerics and masks."""
