"""The kernels that any plan may use."""
