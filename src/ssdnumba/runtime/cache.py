"""Compiled kernels on disk. An entry that is stale, damaged or cannot be stored is simply built again."""

import functools
import hashlib
import multiprocessing
import os
import stat
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from ssdnumba.errors import PlatformError
from ssdnumba.runtime import compiler
from ssdnumba.runtime.driver import INSTALL_HINT
from ssdnumba.runtime.language import Kernel

TOOLS = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-nvjitlink")
_DEVICE_PACKAGES = ("kernels", "tiles", "ptx", "runtime")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("SSDNUMBA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ssdnumba"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _toolchain_digest() -> str:
    """Changes with any source file that can reach a kernel, and with the tools' versions."""
    digest = hashlib.sha256(repr([installed_version(tool) for tool in TOOLS]).encode())
    for package in _DEVICE_PACKAGES:
        for source in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _store() -> Any:
    try:
        from cuda.core.utils import FileStreamProgramCache
    except ImportError as error:
        raise PlatformError(f"cuda-core 1.2 or later is missing; {INSTALL_HINT}") from error
    return FileStreamProgramCache(directory())


def entries() -> list[Path]:
    return [path for path in directory().glob("entries/**/*") if path.is_file()]


def _share_entries() -> None:
    """The store writes private files, which the user of a container image could not read."""
    for path in entries():
        with suppress(OSError):
            if not path.stat().st_mode & stat.S_IROTH:
                path.chmod(0o644)


def cubin_for(variant: Kernel, capability: tuple[int, int]) -> bytes:
    key = f"{_toolchain_digest()} {compiler.architecture(capability)} {variant!r}"
    with suppress(KeyError, OSError):
        entry = bytes(_store()[key])
        checksum, cubin = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(cubin).digest() == checksum:
            return cubin
    cubin = compiler.build(variant, capability).cubin
    try:
        _store()[key] = hashlib.sha256(cubin).digest() + cubin
        _share_entries()
    except OSError as error:
        warnings.warn(f"{_unwritable(error)}, or each process compiles again", stacklevel=2)
    return cubin


def fill(variants: Iterable[Kernel], capability: tuple[int, int], jobs: int | None = None) -> Iterator[Kernel]:
    """Compile into the cache in parallel, and yield each variant when it is there."""
    # Spawned, because a forked process cannot use its parent's CUDA state or threads.
    with ProcessPoolExecutor(jobs or usable_cores(), multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(cubin_for, variant, capability): variant for variant in variants}
        for future in as_completed(futures):
            future.result()
            yield futures[future]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_writable() -> None:
    try:
        directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory()).close()
    except OSError as error:
        raise PlatformError(_unwritable(error)) from error


def _unwritable(error: OSError) -> str:
    problem = f"cannot write the kernel cache in {directory()} ({error.strerror})"
    return f"{problem}; set SSDNUMBA_CACHE_DIR to a writable folder"
