"""Kernels on plain shared-memory chunks, for float32, any size and every GPU from sm_80."""
