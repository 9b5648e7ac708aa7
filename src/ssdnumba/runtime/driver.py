"""The CUDA driver: its errors, its devices and their contexts. Nothing is loaded before a GPU is needed."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ssdnumba.errors import GpuMemoryError, PlatformError
from ssdnumba.packages import cuda_module

OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
LEGACY_DEFAULT_STREAM = 1  # the handle 0, as DLPack and the CUDA array interface spell it
OLDEST_CAPABILITY = (8, 0)
OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"


@dataclass(frozen=True)
class Gpu:
    """What a plan needs to know of a device."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_rate: float = 3.35e6  # bytes in a microsecond, at its peak; by default an H100's


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value from a driver call, which returns its status first."""
    if outcome[0]:
        kind = GpuMemoryError if outcome[0].name == OUT_OF_MEMORY else PlatformError
        raise kind(f"the CUDA driver reported {outcome[0].name}")
    return outcome[-1]


@functools.cache
def api() -> Any:
    """The initialised `cuda.bindings.driver`."""
    driver = cuda_module("cuda.bindings.driver")
    try:
        check_driver(checked(driver.cuDriverGetVersion()), driver.CUDA_VERSION)
        checked(driver.cuInit(0))
    except RuntimeError as error:
        raise PlatformError(f"no usable GPU: {error}") from error
    return driver


def raw_function(name: str, *parameters: Any) -> Any:
    """For those that every call needs. The bindings make an object of each argument and result, which takes longer."""
    address = checked(api().cuGetProcAddress(name.encode(), 12000, 0)[:2])
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(int(address))


def fail(status: int) -> None:
    checked((api().CUresult(status),))


def check_driver(driver: int, packages: int) -> None:
    """Both are CUDA versions, such as 12080. A driver runs what any packages up to its own major version build."""
    has, needs = driver // 1000, packages // 1000
    if has < needs:
        other_packages = f', or pip install "ssdnumba[cu{has}]" in a new environment' if has in OLDEST_DRIVERS else ""
        raise PlatformError(
            f"the NVIDIA driver is for CUDA {has}.{driver % 1000 // 10}, but the installed packages are for CUDA"
            f" {needs}; install driver {OLDEST_DRIVERS[needs]} or later{other_packages}"
        )


def gpu_count() -> int:
    return int(checked(api().cuDeviceGetCount()))


@functools.cache
def gpu_at(device: int) -> Gpu:
    cuda = api()

    def attribute(name: str) -> Any:
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(cuda.cuDeviceGetAttribute(key, device))

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    name = checked(cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
    if (major, minor) < OLDEST_CAPABILITY:
        raise PlatformError(f"{name} has compute capability {major}.{minor}; 8.0 or later is needed")
    transfers = 2 * attribute("MEMORY_CLOCK_RATE") / 1000  # in a microsecond, from kilohertz
    memory_rate = transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Gpu(name, (major, minor), attribute("MULTIPROCESSOR_COUNT"), memory_rate)


@functools.cache
def primary_context(device: int) -> Any:
    """The context that PyTorch, CuPy and JAX use."""
    return checked(api().cuDevicePrimaryCtxRetain(device))


def current_device() -> int | None:
    """That of this thread's context. A new thread has none, and compute-sanitizer reports any call that fails."""
    failed, context = api().cuCtxGetCurrent()
    return None if failed or not int(context) else int(checked(api().cuCtxGetDevice()))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """The caller's context stays if it is that device's, since the null stream and any partition belong to it."""
    if current_device() == device:
        yield
        return
    previous = checked(api().cuCtxGetCurrent())
    try:
        checked(api().cuCtxSetCurrent(primary_context(device)))
        yield
    finally:
        api().cuCtxSetCurrent(previous)


def context_id() -> int:
    """Of the current context. Unlike its handle, it is never reused."""
    return int(checked(api().cuCtxGetId(0)))


def is_capturing(stream: int) -> bool:
    return bool(checked(api().cuStreamIsCapturing(stream)))


def relax_capture_rules() -> Any:
    """Let this thread ask about events while another captures a graph. Returns the rules that it had."""
    return checked(api().cuThreadExchangeStreamCaptureMode(api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))


def core_stream(handle: int) -> Any:
    """As a `cuda.core.Stream`."""
    return cuda_module("cuda.core").Stream.from_handle(handle)


def order_streams(earlier: int, later: int, device: int) -> None:
    """Make `later` wait for what is in `earlier` now. A graph cannot wait for what lies outside it."""
    if (earlier or LEGACY_DEFAULT_STREAM) != (later or LEGACY_DEFAULT_STREAM):
        with on_device(device):
            if not is_capturing(later) or (earlier > LEGACY_DEFAULT_STREAM and is_capturing(earlier)):
                core_stream(later).wait(core_stream(earlier).record())
