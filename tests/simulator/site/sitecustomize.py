"""Python runs this as it starts, which gives a child process its parent's simulated GPU."""

import simulated_gpu

simulated_gpu.install()
