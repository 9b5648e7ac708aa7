"""Reads any tensor as a layout and an address, without copying it."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from ssdnumba.dtypes import BFLOAT16
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError
from ssdnumba.layout import ALIGNMENT, HOST, Layout, dense_strides
from ssdnumba.numerics import Array
from ssdnumba.packages import cuda_module
from ssdnumba.runtime import torch_views
from ssdnumba.runtime.driver import LEGACY_DEFAULT_STREAM, api, checked, current_device, on_device, order_streams

_DLPACK_CPU = 1
_DLPACK_HOSTS, _DLPACK_GPUS = (_DLPACK_CPU, 3), (2, 13)  # also pinned; CUDA and managed
_NO_STREAM = -1

# A `Layout` as the framework spells it: a plain tuple, because a call builds one for each tensor.
Description = tuple[Any, tuple[int, ...], Any, Any, int, bool]
View = tuple[Description, int, object]  # with the address, and what keeps the memory alive


def layout_of(name: str, description: Description) -> Layout:
    if isinstance(description[2], np.dtype):
        return Layout._make(description)
    return torch_views.layout_of(name, *description)


@functools.lru_cache(256)
def _in_bytes(layout: Layout) -> tuple[int, int, tuple[int, ...]]:
    """Its range and strides. A call with indices on the host needs them twice."""
    return *layout.byte_range, tuple(stride * layout.dtype.itemsize for stride in layout.strides)


def as_numpy(layout: Layout, address: int) -> Array:
    """A tensor on the host as an array over the same memory, or one on the GPU over a copy."""
    low, high, byte_strides = _in_bytes(layout)
    if low == high:
        return np.empty(layout.shape, layout.dtype)
    if layout.device == HOST:
        memory = (ctypes.c_char * (high - low)).from_address(address + low)
    else:
        memory = ctypes.create_string_buffer(high - low)
        with on_device(layout.device):
            checked(api().cuCtxSynchronize())
            checked(api().cuMemcpyDtoH(ctypes.addressof(memory), address + low, high - low))
    return np.ndarray(layout.shape, layout.dtype, memoryview(memory), -low, byte_strides)


def is_instance(tensor: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that the program has not."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def device_of(name: str, tensor: Any) -> int:
    if isinstance(tensor, np.ndarray):
        return HOST
    if is_instance(tensor, "torch", "Tensor"):
        return torch_views.device_of(name, tensor.device)
    if hasattr(tensor, "__dlpack_device__"):
        return _dlpack_device(name, tensor)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _device_at(name, tensor.__cuda_array_interface__["data"][0])
    given = "None" if tensor is None else f"a {type(tensor).__name__}"
    raise ArgumentTypeError(f"{name} is {given}; a tensor that supports DLPack or the CUDA array interface is needed")


def _dlpack_device(name: str, tensor: Any) -> int:
    try:
        kind, ordinal = tensor.__dlpack_device__()
    except (BufferError, ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} is on no single CPU or CUDA device: {error}") from error
    if kind not in _DLPACK_HOSTS + _DLPACK_GPUS:
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}; the CPU or a CUDA GPU is needed")
    return HOST if kind in _DLPACK_HOSTS else int(ordinal)


def _device_at(name: str, address: int) -> int:
    """An empty array has no address, and counts as on the current device."""
    if not address:
        return current_device() or 0
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    failed, device = api().cuPointerGetAttribute(attribute, address)
    if failed:
        raise ArgumentError(f"{name} is in no GPU's memory ({failed.name})")
    return int(device)


def _in_elements(name: str, byte_strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    if any(stride % itemsize for stride in byte_strides):
        raise ArgumentError(f"{name} has byte strides {byte_strides}; multiples of its item size are needed")
    return tuple(stride // itemsize for stride in byte_strides)


def _view_numpy(name: str, array: Array) -> View:
    if np.ma.is_masked(array):
        raise ArgumentTypeError(f"{name} has masked elements; fill them first")
    strides = _in_elements(name, array.strides, array.itemsize)
    # Alignment means nothing on the host, and would only split the cache of plans.
    return (array.shape, strides, array.dtype, HOST, 0, array.flags.writeable), array.ctypes.data, array


def _view_cuda_array(name: str, tensor: Any, device: int, stream: int) -> View:
    array = tensor.__cuda_array_interface__
    if array.get("mask") is not None:
        raise ArgumentTypeError(f"{name} has masked elements; fill them first")
    if array.get("stream"):
        order_streams(array["stream"], stream, device)
    shape, (address, readonly), dtype = tuple(array["shape"]), array["data"], np.dtype(array["typestr"])
    if str(getattr(tensor, "dtype", "")) == BFLOAT16.name:  # the interface has no name for it
        dtype = BFLOAT16
    strides = _in_elements(name, array["strides"], dtype.itemsize) if array.get("strides") else dense_strides(shape)
    return (shape, strides, dtype, device, address % ALIGNMENT, not readonly), address, tensor


class _OnTheHost:
    """Hides that memory is pinned, or cuda.core would pass a stream, which NumPy and others refuse."""

    def __init__(self, tensor: Any) -> None:
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


def _view_dlpack(name: str, tensor: Any, device: int, stream: int) -> View:
    """This also makes `stream` wait for the work that produces the tensor."""
    try:
        from_dlpack = cuda_module("cuda.core.utils").StridedMemoryView.from_dlpack
    except PlatformError:
        if device != HOST:
            raise
        return _view_numpy(name, np.from_dlpack(tensor))
    if device == HOST:
        view = from_dlpack(_OnTheHost(tensor), _NO_STREAM)
    else:
        with on_device(device):  # ordering two streams needs a context
            view = from_dlpack(tensor, stream or LEGACY_DEFAULT_STREAM)
    dtype = BFLOAT16 if view.dtype.name == BFLOAT16.name else view.dtype
    writable = not view.readonly and not is_instance(tensor, "jax", "Array")  # JAX's are immutable but do not say so
    strides = view.strides or dense_strides(view.shape)
    return (view.shape, strides, dtype, device, view.ptr % ALIGNMENT, writable), view.ptr, view


def _view(name: str, tensor: Any, stream: int) -> View:
    if isinstance(tensor, np.ndarray):
        return _view_numpy(name, tensor)
    device = device_of(name, tensor)
    if is_instance(tensor, "torch", "Tensor"):
        view: View = torch_views.view(name, tensor)
        if device >= 0:
            order_streams(sys.modules["torch"].cuda.current_stream(device).cuda_stream, stream, device)
        return view
    if device == HOST and is_instance(tensor, "jax", "Array"):
        return _view_numpy(name, np.asarray(tensor))  # NumPy's own DLPack import refuses bfloat16
    # CuPy exports negative strides wrongly through DLPack.
    if is_instance(tensor, "cupy", "ndarray") or not hasattr(tensor, "__dlpack_device__"):
        return _view_cuda_array(name, tensor, device, stream)
    try:
        return _view_dlpack(name, tensor, device, stream)
    except PlatformError:
        raise
    except (BufferError, TypeError, RuntimeError, NotImplementedError) as error:
        raise ArgumentTypeError(f"{name} cannot be read through DLPack: {error}") from error


def view_any(name: str, tensor: Any, stream: int) -> View:
    """`stream` then waits for the work that produces the tensor."""
    description, address, _ = view = _view(name, tensor, stream)
    if not address and 0 not in description[0] and isinstance(description[2], np.dtype):
        raise ArgumentError(f"{name} has elements, but its address is null")
    return view
