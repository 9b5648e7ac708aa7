"""Where a call runs: the device, the stream and the allocator of the framework that x belongs to."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ssdnumba.dtypes import BYTE, DType
from ssdnumba.errors import ArgumentTypeError, GpuMemoryError
from ssdnumba.layout import HOST
from ssdnumba.runtime.device_array import DeviceArray
from ssdnumba.runtime.driver import core_stream, is_capturing, on_device
from ssdnumba.runtime.views import Description, View, is_instance, view_any

Tensors = dict[str, Any]
Pointers = dict[str, int]


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):  # older torch and CuPy
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise ArgumentTypeError(f"stream is a {type(stream).__name__}; a CUDA stream or its integer handle is needed")


class Framework:
    """NumPy, and the base of the others."""

    hands_over = True  # its results, to the caller

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self.owners: list[object] = []  # of the memory that this call reads
        self.borrows = False  # whether an allocator could reuse some of it before our stream is done

    def view(self, name: str, tensor: Any) -> View:
        view = view_any(name, tensor, self.stream)
        self.borrows = self.borrows or not (view[0][3] == HOST or self.frees_in_stream_order(tensor))
        return view

    def frees_in_stream_order(self, tensor: Any) -> bool:
        return False

    def read(self, names: Iterable[str], tensors: Tensors) -> tuple[list[Description], Pointers]:
        """Of those that are given."""
        descriptions, pointers = [], {}
        for name in names:
            if (tensor := tensors.get(name)) is not None:
                description, pointers[name], owner = self.view(name, tensor)
                descriptions.append(description)
                self.owners.append(owner)
        return descriptions, pointers

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """A dense tensor that is safe to use on the stream, and its address."""
        array = np.empty(shape, dtype)
        return array, array.ctypes.data

    def workspace(self, size: int) -> tuple[Any, int]:
        """The same, but it may be dropped as soon as its work is in the stream."""
        return self.empty((size,), BYTE)

    def hand_over(self, results: Tensors) -> Tensors:
        """What the caller gets for the tensors from `empty`, once their work is in the stream."""
        return results

    def memory_error(self, cause: str) -> Exception:
        """What this framework's programs catch when the GPU is full."""
        return GpuMemoryError(cause)


class CuPy(Framework):
    def __init__(self, x: Any, stream: int | None) -> None:
        self._cupy = sys.modules["cupy"]
        self._current = self._cupy.cuda.get_current_stream(x.device.id).ptr
        super().__init__(x.device.id, self._current if stream is None else stream)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        cuda = self._cupy.cuda
        with cuda.Device(self.device):
            if self.stream == self._current:
                array = self._cupy.empty(shape, dtype)
            else:
                with cuda.Stream.from_external(core_stream(self.stream)):
                    array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr

    def frees_in_stream_order(self, tensor: Any) -> bool:
        return self.stream == self._current and is_instance(tensor, "cupy", "ndarray")

    def workspace(self, size: int) -> tuple[Any, int]:
        with on_device(self.device):
            if not is_capturing(self.stream):
                return super().workspace(size)
        # CuPy's pool knows nothing of graphs, and would hand the memory out again. This is the graph's own.
        array = DeviceArray((size,), BYTE, self.device, self.stream)
        return array, array.address


class AnyProducer(Framework):
    """Eager JAX and the rest. They get our buffers, as their own arrays if they follow the array API."""

    def __init__(self, x: Any, device: int, stream: int | None) -> None:
        super().__init__(device, stream or 0)
        self._x = x

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        if self.device == HOST:
            return super().empty(shape, dtype)
        array = DeviceArray(shape, dtype, self.device, self.stream)
        return array, array.address

    def hand_over(self, results: Tensors) -> Tensors:
        return {name: self._as_theirs(result) for name, result in results.items()}

    def memory_error(self, cause: str) -> Exception:
        if not is_instance(self._x, "jax", "Array"):
            return super().memory_error(cause)
        error: Exception = sys.modules["jax"].errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {cause}")
        return error

    def _as_theirs(self, result: Any) -> Any:
        if isinstance(result, DeviceArray):
            result.mark_written()
        if not hasattr(self._x, "__array_namespace__"):
            return result
        namespace = self._x.__array_namespace__()
        if self.device == HOST:
            return namespace.asarray(result, device=self._x.device)
        return namespace.from_dlpack(result)
