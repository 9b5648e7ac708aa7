"""GPU memory of our own, for callers whose framework has no allocator that we can use."""

import ctypes
import math
from typing import Any

import numpy as np

from ssdnumba.dtypes import BFLOAT16, DType
from ssdnumba.errors import GpuMemoryError
from ssdnumba.packages import cuda_module
from ssdnumba.runtime.driver import LEGACY_DEFAULT_STREAM, OUT_OF_MEMORY, core_stream, is_capturing, on_device

_DLPACK_CUDA, _DLPACK_BFLOAT = 2, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # in dlpack.h's two managed tensors
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabel_as_bfloat16(capsule: Any) -> None:
    """cuda.core cannot export bfloat16, so it exports uint16 and we correct the type."""
    name = _capsule_name(capsule)
    ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]).value = _DLPACK_BFLOAT


def _allocate(resource: Any, size: int, stream: Any) -> Any:
    try:
        return resource.allocate(size, stream=stream)
    except Exception as error:  # cuda.core's class is private, and the same for every failure
        if OUT_OF_MEMORY in str(error):
            raise GpuMemoryError(f"the GPU has no room for {size:,} bytes") from error
        raise


class DeviceArray:
    """Any framework takes it with its `from_dlpack`, and Numba with `as_cuda_array`."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, device: int, stream: int) -> None:
        core = cuda_module("cuda.core")
        self.shape, self.dtype, self._device = shape, dtype, device
        with on_device(device):
            self._stream = core_stream(stream)
            resource = core.GraphMemoryResource(device) if is_capturing(stream) else core.Device(device).memory_resource
            buffer = _allocate(resource, max(1, math.prod(shape)) * dtype.itemsize, self._stream)
        self._written: Any = None
        self.address = int(buffer.handle)
        exported = np.dtype(np.uint16) if dtype == BFLOAT16 else dtype
        self._view = cuda_module("cuda.core.utils").StridedMemoryView.from_buffer(buffer, shape, dtype=exported)

    def mark_written(self) -> None:
        """Consumers wait for the work that is in the stream now."""
        with on_device(self._device):
            self._written = self._stream.record()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != -1 and self._written is not None:
            with on_device(self._device):
                core_stream(stream or 0).wait(self._written)
        capsule = self._view.__dlpack__(**options)
        if self.dtype == BFLOAT16:
            relabel_as_bfloat16(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data, stream = (self.address, False), int(self._stream.handle) or LEGACY_DEFAULT_STREAM
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": stream}
