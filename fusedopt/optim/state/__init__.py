"""How weights and moments are stored, checked, sharded and saved."""
