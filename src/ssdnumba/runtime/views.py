"""Reads any tensor as a layout and an address, without copying it."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdnumba.dtypes import BFLOAT16, CPU_FLOATS, INTEGERS, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError
from ssdnumba.layout import ALIGNMENT, HOST, Layout, dense_strides
from ssdnumba.runtime.driver import INSTALL_HINT, api, checked, on_device

Array = NDArray[Any]

_DLPACK_HOSTS, _DLPACK_GPUS = (1, 3), (2, 13)  # CPU and pinned; CUDA and managed
_LEGACY_DEFAULT_STREAM, _NO_STREAM = 1, -1  # as DLPack spells them


# A `Layout` as the framework spells it: a plain tuple, because a call builds one for each tensor.
Description = tuple[Any, tuple[int, ...], Any, int, int, bool]
View = tuple[Description, int, object]  # with the address, and what keeps the memory alive


def layout_of(name: str, description: Description) -> Layout:
    shape, strides, dtype, *rest = description
    if not isinstance(dtype, np.dtype):
        if dtype not in torch_dtypes():
            raise ArgumentTypeError(f"{name} has dtype {dtype}, which ssdnumba does not take")
        dtype = torch_dtypes()[dtype]
    return Layout._make((tuple(shape), strides, dtype, *rest))


def as_numpy(name: str, view: View) -> Array:
    """A tensor on the host as an array over the same memory, or one on the GPU over a copy."""
    description, address, owner = view
    layout = layout_of(name, description)
    low, high = layout.byte_range
    if low == high:
        return np.empty(layout.shape, layout.dtype)
    if layout.device == HOST:
        memory = (ctypes.c_char * (high - low)).from_address(address + low)
        vars(memory)["owner"] = owner
    else:
        memory = ctypes.create_string_buffer(high - low)
        with on_device(layout.device):
            checked(api().cuCtxSynchronize())
            checked(api().cuMemcpyDtoH(ctypes.addressof(memory), address + low, high - low))
    byte_strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
    return np.ndarray(layout.shape, layout.dtype, memoryview(memory), -low, byte_strides)


def is_instance(tensor: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that the program has not."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(tensor, getattr(loaded, name))


@functools.cache
def torch_dtypes() -> dict[Any, DType]:
    return {getattr(sys.modules["torch"], dtype.name): dtype for dtype in (*CPU_FLOATS, *INTEGERS)}


def device_of(name: str, tensor: Any) -> int:
    if isinstance(tensor, np.ndarray):
        return HOST
    if not hasattr(tensor, "__dlpack_device__"):
        given = "None" if tensor is None else f"a {type(tensor).__name__}"
        raise ArgumentTypeError(f"{name} is {given}; a tensor that supports DLPack is needed")
    try:
        kind, ordinal = tensor.__dlpack_device__()
    except (BufferError, ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} is on no single CPU or CUDA device: {error}") from error
    if kind not in _DLPACK_HOSTS + _DLPACK_GPUS:
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}; the CPU or a CUDA GPU is needed")
    return HOST if kind in _DLPACK_HOSTS else int(ordinal)


def view_torch(name: str, tensor: Any) -> View:
    """Cheaper than DLPack, and enough while we work on torch's current stream."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"{name} requires a gradient, which this call would lose;"
            " use ssdnumba_adapters.torch, or detach it or call under torch.no_grad()"
        )
    device = tensor.get_device() if tensor.is_cuda else HOST if tensor.is_cpu else device_of(name, tensor)
    try:
        address = tensor.data_ptr()
        return (tensor.shape, tensor.stride(), tensor.dtype, device, address % ALIGNMENT, True), address, tensor
    except RuntimeError as error:
        raise ArgumentTypeError(f"{name} has no dense storage: {error}") from error


def _view_numpy(name: str, array: Array) -> View:
    if any(stride % array.itemsize for stride in array.strides):
        raise ArgumentError(f"{name} has byte strides {array.strides}; multiples of its item size are needed")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    # Alignment means nothing on the host, and would only split the cache of plans.
    return (array.shape, strides, array.dtype, HOST, 0, array.flags.writeable), array.ctypes.data, array


def _view_dlpack(name: str, tensor: Any, device: int, stream: int) -> View:
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError as error:
        if device != HOST:
            raise PlatformError(f"{name} is on a GPU, but cuda-core is missing; {INSTALL_HINT}") from error
        return _view_numpy(name, np.from_dlpack(tensor))
    if device == HOST:
        view = StridedMemoryView.from_dlpack(tensor, _NO_STREAM)
    else:
        with on_device(device):  # ordering two streams needs a context
            view = StridedMemoryView.from_dlpack(tensor, stream or _LEGACY_DEFAULT_STREAM)
    dtype = BFLOAT16 if view.dtype.name == BFLOAT16.name else view.dtype
    writable = not view.readonly and not is_instance(tensor, "jax", "Array")  # JAX's are immutable but do not say so
    strides = view.strides or dense_strides(view.shape)
    return (view.shape, strides, dtype, device, view.ptr % ALIGNMENT, writable), view.ptr, view


def view_any(name: str, tensor: Any, stream: int) -> View:
    """Through DLPack, which also makes `stream` wait for the work that produces the tensor."""
    if isinstance(tensor, np.ndarray):
        return _view_numpy(name, tensor)
    device = device_of(name, tensor)
    if is_instance(tensor, "torch", "Tensor"):
        view = view_torch(name, tensor)
        if device == HOST:
            return view
        tensor = tensor.detach()
    elif device == HOST and is_instance(tensor, "jax", "Array"):
        return _view_numpy(name, np.asarray(tensor))  # NumPy's own DLPack import refuses bfloat16
    try:
        return _view_dlpack(name, tensor, device, stream)
    except PlatformError:
        raise
    except (BufferError, TypeError, RuntimeError, NotImplementedError) as error:
        raise ArgumentTypeError(f"{name} cannot be read through DLPack: {error}") from error
