"""Builds one kernel variant into a cubin. It needs the compiler wheels, and no GPU or driver."""

import gc
import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ssdnumba.errors import PlatformError
from ssdnumba.runtime.driver import INSTALL_HINT
from ssdnumba.runtime.language import Kernel


class Binary(NamedTuple):
    cubin: bytes
    log: str  # from ptxas: registers, spills and warnings


def architecture(capability: tuple[int, int]) -> str:
    """wgmma exists only in Hopper's `a` target."""
    return f"sm_{capability[0]}{capability[1]}{'a' if capability == (9, 0) else ''}"


def require_tools() -> None:
    """NVVM and nvJitLink may come from wheels or from an installed toolkit."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        for library in ("nvvm", "nvJitLink"):
            load_nvidia_dynamic_lib(library)
        importlib.import_module("numba_cuda")
    except (ImportError, RuntimeError) as error:
        raise PlatformError(f"kernels cannot be compiled ({str(error).splitlines()[0]}); {INSTALL_HINT}") from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba keeps most of the objects that it makes, so each collection would walk them and free little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def build(variant: Kernel, capability: tuple[int, int]) -> Binary:
    """Python to LTO-IR to a cubin.

    nvJitLink takes PTX as relocatable code, which drops `setmaxnreg` and serialises wgmma. LTO-IR
    has no such trouble.
    """
    require_tools()
    from cuda.bindings import nvjitlink

    from ssdnumba.runtime.numba_bridge import compile_to_lto

    name = architecture(capability)
    code = compile_to_lto(pkgutil.resolve_name(variant.entry), variant, name)
    options = [f"-arch={name}", "-lto", "-Xptxas=-v", "-verbose", "-no-cache"]
    link = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
        log = bytearray(nvjitlink.get_info_log_size(link))
        nvjitlink.get_info_log(link, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(link))
        nvjitlink.get_error_log(link, log)
        raise PlatformError(
            f"nvJitLink could not build {variant} for {name}; it must be at least as new as NVVM:\n{log.decode()}"
        ) from error
    finally:
        nvjitlink.destroy(link)
    return Binary(bytes(cubin), log.decode().strip("\0"))
