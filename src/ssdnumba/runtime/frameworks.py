"""Where a call runs: the device, the stream and the allocator of the framework that x belongs to."""

import functools
import sys
from typing import Any

import numpy as np

from ssdnumba.dtypes import DType
from ssdnumba.errors import ArgumentTypeError
from ssdnumba.layout import HOST, dense_strides
from ssdnumba.runtime.device_array import DeviceArray
from ssdnumba.runtime.driver import core_stream
from ssdnumba.runtime.views import View, device_of, is_instance, view_any, view_torch

Tensors = dict[str, Any]
Views = dict[str, View]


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

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream

    def view(self, name: str, tensor: Any) -> View:
        return view_any(name, tensor, self.stream)

    def views(self, tensors: Tensors) -> Views:
        """Of those that are given."""
        return {name: self.view(name, tensor) for name, tensor in tensors.items() if tensor is not None}

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """A dense tensor that is safe to use on the stream, and its address."""
        array = np.empty(shape, dtype)
        return array, array.ctypes.data

    def hand_over(self, result: Any) -> Any:
        """What the caller gets for a tensor from `empty`, once its work is in the stream."""
        return result


@functools.lru_cache(1024)
def _in_torch_terms(shape: tuple[int, ...], dtype: DType) -> tuple[tuple[int, ...], Any]:
    """A dense tensor's strides, and its dtype."""
    return dense_strides(shape), getattr(sys.modules["torch"], dtype.name)


class Torch(Framework):
    def __init__(self, x: Any, device: int, stream: int | None) -> None:
        self._torch, self._x, self.device = sys.modules["torch"], x, device
        # The public `current_stream()` builds an object, and takes 5 us.
        current = 0 if device == HOST else self._torch._C._cuda_getCurrentRawStream(device)
        self.stream = current if stream is None or device == HOST else stream
        self._on_current_stream = self.stream == current

    def view(self, name: str, tensor: Any) -> View:
        if isinstance(tensor, self._torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(self._external_stream())  # or its memory may be reused while we read it
        return super().view(name, tensor)

    def views(self, tensors: Tensors) -> Views:
        if not self._on_current_stream:
            return super().views(tensors)
        torch_tensor = self._torch.Tensor
        return {
            name: view_torch(name, tensor) if isinstance(tensor, torch_tensor) else self.view(name, tensor)
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        strides, torch_dtype = _in_torch_terms(shape, dtype)
        if self.device == HOST:
            tensor = self._x.new_empty(shape, dtype=torch_dtype)
        elif self._on_current_stream and self.device == self._torch._C._cuda_getDevice():
            # What `torch.compile`'s code calls. It skips the dispatcher, which is over half of the cost.
            tensor = self._torch._C._dynamo.guards._empty_strided_cuda(shape, strides, torch_dtype)
        else:
            with self._torch.cuda.stream(self._external_stream()):
                tensor = self._x.new_empty(shape, dtype=torch_dtype)
        return tensor, tensor.data_ptr()

    def _external_stream(self) -> Any:
        cuda = self._torch.cuda
        return cuda.ExternalStream(self.stream, self.device) if self.stream else cuda.default_stream(self.device)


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

    def hand_over(self, result: Any) -> Any:
        if isinstance(result, DeviceArray):
            result.mark_written()
        if not hasattr(self._x, "__array_namespace__"):
            return result
        namespace = self._x.__array_namespace__()
        if self.device == HOST:
            return namespace.asarray(result, device=self._x.device)
        return namespace.from_dlpack(result)


def framework_of(name: str, x: Any, stream: Any) -> Framework:
    handle = None if stream is None else stream_handle(stream)
    if is_instance(x, "torch", "Tensor"):
        return Torch(x, x.get_device() if x.is_cuda else device_of(name, x), handle)
    if isinstance(x, np.ndarray):
        return Framework(HOST, 0)
    return CuPy(x, handle) if is_instance(x, "cupy", "ndarray") else AnyProducer(x, device_of(name, x), handle)
