"""Mamba-3 with a single input and output: the scan, with a rotation before it and other weights for its tokens."""
