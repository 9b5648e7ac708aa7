"""Runs a plan's launches. Parameters are packed once; a call swaps in its pointers and launches."""

import ctypes
import functools
import struct
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ssdnumba.dsl.language import NO_MAP, Address, Long, Pointer, TensorMap
from ssdnumba.errors import ArgumentError
from ssdnumba.runtime.driver import api, checked, is_capturing, on_device, primary_context
from ssdnumba.runtime.frameworks import Pointers
from ssdnumba.runtime.launches import AnyLaunch, Clear, Launch, Upload
from ssdnumba.runtime.loader import load, loaded
from ssdnumba.runtime.uploads import upload
from ssdnumba.runtime.views import as_numpy

_FORMATS: dict[Any, str] = {int: "i", Long: "q", Pointer: "q", float: "f"}
_TENSOR_MAP_BYTES = 128
_PLACEHOLDER_ADDRESS = 1 << 40
_UNKNOWN = -1  # stands for a value while it changes, so that Ctrl-C cannot leave the old one on record


@functools.cache
def _parameter_types(annotation: Any) -> tuple[Any, ...]:
    """Numba passes each leaf of a nested tuple as a parameter of its own."""
    if annotation in _FORMATS or annotation is TensorMap:
        return (annotation,)
    if typing.get_origin(annotation) is tuple:
        fields = list(typing.get_args(annotation))
    else:
        fields = list(typing.get_type_hints(annotation, include_extras=True).values())
    return tuple(leaf for field in fields for leaf in _parameter_types(field))


def _leaves(value: tuple[Any, ...]) -> Iterator[Any]:
    for item in value:
        yield from _leaves(item) if isinstance(item, tuple) else (item,)


def _encode(tensor_map: TensorMap) -> bytes:
    cuda, rank = api(), len(tensor_map.sizes)
    encoded = checked(
        cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank,
            _PLACEHOLDER_ADDRESS,
            [cuda.cuuint64_t(size) for size in tensor_map.sizes],
            [cuda.cuuint64_t(stride) for stride in tensor_map.byte_strides],
            [cuda.cuuint32_t(size) for size in tensor_map.box],
            [cuda.cuuint32_t(1)] * rank,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


def _configure(launch: Launch) -> Any:
    cuda, kernel = api(), launch.kernel
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.blockDimX = launch.blocks, launch.threads or kernel.threads
    configuration.gridDimY = configuration.gridDimZ = configuration.blockDimY = configuration.blockDimZ = 1
    configuration.sharedMemBytes = kernel.shared_bytes
    if kernel.starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return configuration


class _PackedLaunch:
    def __init__(self, launch: Launch, device: int) -> None:
        self._function = loaded[launch.kernel, device]
        self._configuration, self._stream = _configure(launch), 0
        kinds = _parameter_types(type(launch.arguments))
        # Every scalar gets 8 bytes, and a tensor map gets room to be aligned to its size.
        self._memory = (ctypes.c_int64 * (len(kinds) + kinds.count(TensorMap) * _TENSOR_MAP_BYTES // 4))()
        self._table = (ctypes.c_void_p * len(kinds))()
        self._addresses: list[tuple[int, str, int]] = []
        self._maps: list[tuple[int, Any, str, int]] = []
        self._map_addresses = [_PLACEHOLDER_ADDRESS] * len(kinds)
        base, offset = ctypes.addressof(self._memory), 0
        for index, (kind, value) in enumerate(zip(kinds, _leaves(launch.arguments), strict=True)):
            if kind is TensorMap:
                offset += -(base + offset) % _TENSOR_MAP_BYTES
                if value is not NO_MAP:
                    ctypes.memmove(base + offset, _encode(value), _TENSOR_MAP_BYTES)
                    tensor_map = api().CUtensorMap(_ptr=base + offset)
                    self._maps.append((index, tensor_map, value.address.buffer, int(value.address)))
            elif isinstance(value, Address):
                self._addresses.append((offset // 8, value.buffer, int(value)))
            else:
                struct.pack_into(_FORMATS[kind], self._memory, offset, value)
            self._table[index] = base + offset
            offset += _TENSOR_MAP_BYTES if kind is TensorMap else 8

    def __call__(self, pointers: Pointers, stream: int) -> None:
        cuda, memory, known = api(), self._memory, self._map_addresses
        for index, buffer, offset in self._addresses:
            memory[index] = pointers[buffer] + offset
        for index, tensor_map, buffer, offset in self._maps:
            if (address := pointers[buffer] + offset) != known[index]:  # allocators often repeat themselves
                known[index] = _UNKNOWN
                checked(cuda.cuTensorMapReplaceAddress(tensor_map, address))
                known[index] = address
        if stream != self._stream:
            self._stream = _UNKNOWN
            self._configuration.hStream = stream
            self._stream = stream
        checked(cuda.cuLaunchKernelEx(self._configuration, self._function, ctypes.addressof(self._table), 0))


def _clear(launch: Clear, pointers: Pointers, stream: int) -> None:
    checked(api().cuMemsetD32Async(pointers[launch.target.buffer] + launch.target, 0, launch.size // 4, stream))


def _upload(launch: Upload, device: int, pointers: Pointers, stream: int) -> None:
    if is_capturing(stream):
        raise ArgumentError(f"{launch.source} is on the CPU; it must be on the GPU while a CUDA graph is captured")
    upload(
        as_numpy(launch.layout, pointers[launch.source]), pointers[launch.target.buffer] + launch.target, device, stream
    )


def _prepare(launch: AnyLaunch, device: int) -> Callable[[Pointers, int], None]:
    if isinstance(launch, Launch):
        return _PackedLaunch(launch, device)
    return (
        functools.partial(_clear, launch) if isinstance(launch, Clear) else functools.partial(_upload, launch, device)
    )


class Program:
    """Making one compiles or loads every kernel, so a failure there comes before any write."""

    def __init__(self, launches: Sequence[AnyLaunch], device: int) -> None:
        self._device, self._context = device, int(primary_context(device))
        self._lock = threading.Lock()  # the packed parameters are shared until the driver has copied them
        load([launch.kernel for launch in launches if isinstance(launch, Launch)], device)
        with on_device(device):
            self._launches = [_prepare(launch, device) for launch in launches]

    def run(self, pointers: Pointers, stream: int) -> None:
        if int(api().cuCtxGetCurrent()[1]) == self._context:
            with self._lock:
                for launch in self._launches:
                    launch(pointers, stream)
        else:
            with on_device(self._device):
                self.run(pointers, stream)
