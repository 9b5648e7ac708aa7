"""Runs a plan's launches. Parameters are packed once; a call swaps in its pointers and launches."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ssdnumba.dsl.language import Kernel
from ssdnumba.errors import ArgumentError
from ssdnumba.runtime.driver import api, checked, fail, is_capturing, on_device, primary_context, raw_function
from ssdnumba.runtime.frameworks import Pointers
from ssdnumba.runtime.launches import AnyLaunch, Clear, Launch, Upload
from ssdnumba.runtime.loader import load, loaded
from ssdnumba.runtime.parameters import PLACEHOLDER_ADDRESS, Parameters
from ssdnumba.runtime.uploads import upload
from ssdnumba.runtime.views import as_numpy

_UNKNOWN = -1  # stands for a value while it changes, so that Ctrl-C cannot leave the old one on record


@functools.cache
def _raw_functions() -> tuple[Any, Any, Any]:
    pointer = ctypes.c_void_p
    return (
        raw_function("cuLaunchKernelEx", pointer, pointer, pointer, pointer),
        raw_function("cuTensorMapReplaceAddress", pointer, pointer),
        raw_function("cuCtxGetCurrent", pointer),
    )


@functools.lru_cache(1024)
def _configuration(kernel: Kernel, blocks: int, threads: int, stream: int) -> tuple[int, int, Any]:
    """The stream, the configuration's address, and what owns that."""
    cuda = api()
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.blockDimX = blocks, threads or kernel.threads
    configuration.gridDimY = configuration.gridDimZ = configuration.blockDimY = configuration.blockDimZ = 1
    configuration.sharedMemBytes, configuration.hStream = kernel.shared_bytes, stream
    if kernel.starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return stream, configuration.getPtr(), configuration


class _PackedLaunch:
    def __init__(self, launch: Launch, device: int) -> None:
        self._launch, self._function = launch, int(loaded[launch.kernel, device])
        self._launch_kernel, self._replace_address, _ = _raw_functions()
        self._parameters, self._configured = Parameters(launch.arguments), (_UNKNOWN, 0, None)
        self._map_addresses = [PLACEHOLDER_ADDRESS] * len(self._parameters.maps)

    def __call__(self, pointers: Pointers, stream: int) -> None:
        parameters, known = self._parameters, self._map_addresses
        memory = parameters.memory
        for index, buffer, offset in parameters.addresses:
            memory[index] = pointers[buffer] + offset
        for index, tensor_map, buffer, offset in parameters.maps:
            if (address := pointers[buffer] + offset) != known[index]:  # allocators often repeat themselves
                known[index] = _UNKNOWN
                if status := self._replace_address(tensor_map, address):
                    fail(status)
                known[index] = address
        if stream != self._configured[0]:
            launch = self._launch
            self._configured = _configuration(launch.kernel, launch.blocks, launch.threads, stream)
        if status := self._launch_kernel(self._configured[1], self._function, parameters.table, None):
            fail(status)


def _clear(launch: Clear, pointers: Pointers, stream: int) -> None:
    checked(api().cuMemsetD32Async(pointers[launch.target.buffer] + launch.target, 0, launch.size // 4, stream))


def _upload(launch: Upload, pointers: Pointers, stream: int) -> None:
    if is_capturing(stream):
        raise ArgumentError(f"{launch.source} is on the CPU; it must be on the GPU while a CUDA graph is captured")
    upload(as_numpy(launch.layout, pointers[launch.source]), pointers[launch.target.buffer] + launch.target, stream)


def _prepare(launch: AnyLaunch, device: int) -> Callable[[Pointers, int], None]:
    if isinstance(launch, Launch):
        return _PackedLaunch(launch, device)
    return functools.partial(_clear, launch) if isinstance(launch, Clear) else functools.partial(_upload, launch)


class Program:
    """Making one compiles or loads every kernel, so a failure there comes before any write."""

    def __init__(self, launches: Sequence[AnyLaunch], device: int) -> None:
        self._device, self._primary = device, int(primary_context(device))
        self._lock = threading.Lock()  # the packed parameters are shared until the driver has copied them
        load([launch.kernel for launch in launches if isinstance(launch, Launch)], device)
        self._get_context, self._current = _raw_functions()[2], (ctypes.c_void_p * 1)()
        with contextlib.nullcontext() if self._is_primary_current() else on_device(device):
            self._launches = [_prepare(launch, device) for launch in launches]

    def _is_primary_current(self) -> bool:
        """The usual case, which spares `on_device`."""
        return not self._get_context(self._current) and self._current[0] == self._primary

    def run(self, pointers: Pointers, stream: int) -> None:
        with self._lock:
            if self._is_primary_current():
                self._launch_all(pointers, stream)
            else:
                with on_device(self._device):
                    self._launch_all(pointers, stream)

    def _launch_all(self, pointers: Pointers, stream: int) -> None:
        for launch in self._launches:
            launch(pointers, stream)
