"""fusedopt's benchmarks: each case races fusedopt against its peers in one process."""
