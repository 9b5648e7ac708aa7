"""The gated, grouped RMS norm."""
