"""Every private name of torch and Triton. A change in one costs speed, never a result."""
