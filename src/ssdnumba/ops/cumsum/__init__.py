"""Inclusive sums along rows."""
