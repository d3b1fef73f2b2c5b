"""What `fuse` knows about PEFT."""

# The Python module of the layers that LoRA puts in the place of a linear or convolution layer.
# As the layer that it wraps does, each returns a new tensor.
LORA_LAYERS = "peft.tuners.lora.layer"
