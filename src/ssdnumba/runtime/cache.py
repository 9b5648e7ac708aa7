"""Compiled kernels on disk. An entry that is stale, damaged or cannot be stored is simply built again."""

import functools
import hashlib
import logging
import os
import stat
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssdnumba.dsl import compiler
from ssdnumba.dsl.language import Kernel
from ssdnumba.errors import PlatformError
from ssdnumba.packages import cuda_module, installed_version

TOOLS = (
    "numba",
    "numba-cuda",
    "llvmlite",
    "nvidia-nvvm",
    "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-nvjitlink-cu12",
    "cuda-bindings",
)
_LOG = logging.getLogger("ssdnumba")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BUILDING: dict[str, threading.Lock] = {}  # a thread waits only for the kernel that it needs itself


def directory() -> Path:
    if chosen := os.environ.get("SSDNUMBA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ssdnumba"


@functools.cache
def _toolchain_digest() -> str:
    """Changes with any file of the package, since device code can reach them all, and with the tools' versions."""
    digest = hashlib.sha256(repr([installed_version(tool) for tool in TOOLS]).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _store() -> Any:
    return cuda_module("cuda.core.utils").FileStreamProgramCache(directory())


def entries() -> list[Path]:
    return [path for path in directory().glob("entries/**/*") if path.is_file()]


def _share_entries() -> None:
    """The store writes private files, which the user of a container image could not read."""
    for path in entries():
        with suppress(OSError):
            if not path.stat().st_mode & stat.S_IROTH:
                path.chmod(0o644)


def _key(variant: Kernel, capability: tuple[int, int]) -> str:
    return f"{_toolchain_digest()} {compiler.architecture(capability)} {variant!r}"


def cubin_for(variant: Kernel, capability: tuple[int, int]) -> bytes:
    key = _key(variant, capability)
    with _BUILDING.setdefault(key, threading.Lock()):
        return _stored(key) or _keep(key, compiler.build_apart(variant, capability))


def _stored(key: str) -> bytes | None:
    with suppress(KeyError, OSError):
        entry = bytes(_store()[key])
        checksum, cubin = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(cubin).digest() == checksum:
            return cubin
    return None


def _keep(key: str, cubin: bytes) -> bytes:
    try:
        _store()[key] = hashlib.sha256(cubin).digest() + cubin
        _share_entries()
    except OSError as error:
        warnings.warn(f"{_unwritable(error)}, or each process compiles again", stacklevel=2)
    return cubin


def cubins_for(
    variants: Iterable[Kernel], capability: tuple[int, int], jobs: int | None = None, level: int = logging.WARNING
) -> Iterator[tuple[Kernel, bytes]]:
    """Each as soon as it is there. Those that are missing are built in parallel, and logged once at `level`."""
    missing = []
    for variant in variants:
        if cubin := _stored(_key(variant, capability)):
            yield variant, cubin
        else:
            missing.append(variant)
    if not missing:
        return
    names = ", ".join(sorted({variant.name for variant in missing}))
    _LOG.log(level, "ssdnumba is compiling %s into %s; ssdnumba.precompile() does that ahead", names, directory())
    pool = ThreadPoolExecutor(jobs or usable_cores())
    try:
        futures = {pool.submit(cubin_for, variant, capability): variant for variant in missing}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
