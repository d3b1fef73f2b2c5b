"""Records a layer's allocations and launches once, and repeats them for each call."""
