"""The element types of tensors, as the host and the kernels name them."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
BYTE: DType = np.dtype(np.uint8)

GPU_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)
CPU_FLOATS = (*GPU_FLOATS, FLOAT64)
INTEGERS = (INT32, INT64)
NAMES = {dtype: dtype.name for dtype in (*CPU_FLOATS, *INTEGERS, BYTE)}  # NumPy takes microseconds to spell one


def accumulation_dtype(x: DType) -> DType:
    """The dtype of the states and sums of a scan over `x`."""
    return FLOAT64 if x == FLOAT64 else FLOAT32


def would_round(given: DType, stored: DType) -> bool:
    """Neither 16-bit float holds all values of the other."""
    return given != stored and given.itemsize >= stored.itemsize
