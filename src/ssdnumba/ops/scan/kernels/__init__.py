"""Device code, and beside it the arguments that the host fills in."""
