"""One step: who updates each parameter, in which batches, and the plan that repeats it."""
