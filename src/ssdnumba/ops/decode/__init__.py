"""One token of the scan."""
