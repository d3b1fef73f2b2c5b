"""Back-end choice, builds, caches and launches. Knows no optimizer and no layer."""
