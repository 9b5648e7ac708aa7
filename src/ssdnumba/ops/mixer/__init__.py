"""Everything between a Mamba-2 layer's two projections."""
