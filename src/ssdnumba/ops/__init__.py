"""A folder for each operation: its public functions, specification, planner, CPU path and kernels."""
