"""`python -m fusedopt`: small problems on this machine, compared with torch in float64."""
