"""The device language: Python on numba-cuda's compiler, with the Hopper instructions that it lacks."""
