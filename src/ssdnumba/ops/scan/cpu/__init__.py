"""The chunked algorithm on NumPy."""
