"""The CUDA driver: its errors, its devices and their contexts. Nothing is loaded before a GPU is needed."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ssdnumba.errors import PlatformError

INSTALL_HINT = 'install the GPU support with: pip install "ssdnumba[cu13]"'
OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Gpu:
    """What a plan needs to know of a device."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value from a driver call, which returns its status first."""
    if outcome[0]:
        raise PlatformError(f"the CUDA driver reported {outcome[0].name}")
    return outcome[-1]


@functools.cache
def api() -> Any:
    """The initialised `cuda.bindings.driver`."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise PlatformError(f"cuda-bindings is missing; {INSTALL_HINT}") from error
    try:
        checked(driver.cuInit(0))
    except RuntimeError as error:
        raise PlatformError(f"no usable GPU: an NVIDIA driver of version 580 or later is needed ({error})") from error
    return driver


def gpu_count() -> int:
    return int(checked(api().cuDeviceGetCount()))


@functools.cache
def gpu_at(device: int) -> Gpu:
    cuda = api()
    major, minor, multiprocessors = (
        checked(cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = checked(cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
    if (major, minor) < OLDEST_CAPABILITY:
        raise PlatformError(f"{name} has compute capability {major}.{minor}; 8.0 or later is needed")
    return Gpu(name, (major, minor), multiprocessors)


@functools.cache
def primary_context(device: int) -> Any:
    """The context that PyTorch, CuPy and JAX use."""
    return checked(api().cuDevicePrimaryCtxRetain(device))


def is_current(device: int) -> bool:
    return int(api().cuCtxGetCurrent()[1]) == int(primary_context(device))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """A new thread has no context, and the caller's may be another device's."""
    checked(api().cuCtxPushCurrent(primary_context(device)))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def is_capturing(stream: int) -> bool:
    return bool(checked(api().cuStreamIsCapturing(stream)))


def core_stream(handle: int) -> Any:
    """As a `cuda.core.Stream`."""
    from cuda.core import Stream

    return Stream.from_handle(handle)
