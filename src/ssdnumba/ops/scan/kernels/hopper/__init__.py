"""Warp-specialised kernels for sm_90a, on TMA and wgmma."""
