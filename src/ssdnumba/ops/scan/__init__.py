"""The SSD scan, forward and backward."""
