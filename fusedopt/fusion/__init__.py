"""`fuse(model)`: finds chains of layers in a model's source, and runs each as one operator."""
