"""Compiled kernels on disk. An entry that is stale, damaged or cannot be stored is simply built again."""

import functools
import hashlib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from ssdnumba.dsl import compiler
from ssdnumba.dsl.language import Kernel
from ssdnumba.errors import PlatformError
from ssdnumba.packages import installed_version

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
_READ, _ENTER = 0o444, 0o111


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


def entries() -> list[Path]:
    return list(directory().glob("cubins/*.cubin"))


def _entry(variant: Kernel, capability: tuple[int, int]) -> Path:
    key = f"{_toolchain_digest()} {compiler.architecture(capability)} {variant!r}"
    return directory() / "cubins" / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"


def cubin_for(variant: Kernel, capability: tuple[int, int]) -> bytes:
    """Of the threads and processes that want one kernel together, one builds it and the others wait."""
    entry = _entry(variant, capability)
    with ExitStack() as held:
        with suppress(OSError):  # `_keep` warns of a folder that cannot be written
            _make_folder(entry.parent)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        return _stored(entry) or _keep(entry, compiler.build_apart(variant, capability))


def _stored(entry: Path) -> bytes | None:
    """It writes nothing, so a read-only cache serves too."""
    with suppress(OSError):
        content = entry.read_bytes()
        checksum, cubin = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(cubin).digest() == checksum:
            return cubin
    return None


def _keep(entry: Path, cubin: bytes) -> bytes:
    """A reader that sees half of it finds the checksum wrong, and then waits for the lock."""
    try:
        entry.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        _let_all(_READ, entry)
    except OSError as error:
        warnings.warn(f"{_unwritable(error)}, or each process compiles again", stacklevel=2)
    return cubin


def _let_all(permissions: int, path: Path) -> None:
    """Whatever the umask, since the user of a container image is seldom the one who filled its cache."""
    path.chmod(path.stat().st_mode | permissions)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _let_all(_READ | _ENTER, folder)


def cubins_for(
    variants: Iterable[Kernel], capability: tuple[int, int], jobs: int | None = None, level: int = logging.WARNING
) -> Iterator[tuple[Kernel, bytes]]:
    """Each as soon as it is there. Those that are missing are built in parallel, and logged once at `level`."""
    missing = []
    for variant in variants:
        if cubin := _stored(_entry(variant, capability)):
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
        _make_folder(directory())
        tempfile.TemporaryFile(dir=directory()).close()
    except OSError as error:
        raise PlatformError(_unwritable(error)) from error


def _unwritable(error: OSError) -> str:
    problem = f"cannot write the kernel cache in {directory()} ({error.strerror})"
    return f"{problem}; set SSDNUMBA_CACHE_DIR to a writable folder"
