"""Kernels on plain shared-memory tiles, for float32, any size and every GPU from sm_80."""
