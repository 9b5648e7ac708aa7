"""Pure functions from a problem to the launches that solve it."""
