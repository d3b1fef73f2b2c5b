"""All that fusedopt knows about other libraries. Importing this imports none of them."""
