"""Builds one kernel variant into a cubin. It needs the compiler wheels, and no GPU or driver."""

import gc
import importlib
import os
import pickle
import pkgutil
import subprocess
import sys
from typing import NamedTuple

from ssdnumba.dsl.language import Kernel
from ssdnumba.errors import PlatformError
from ssdnumba.packages import INSTALL_HINT

_ELF = b"\x7fELF"
OLDEST_NVJITLINK = 12, 6
BLACKWELL = 10, 0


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
        for module in ("cuda.core", "numba", "numba_cuda"):
            importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise PlatformError(f"kernels cannot be compiled ({error}); {INSTALL_HINT}") from error
    if (version := tuple(importlib.import_module("cuda.bindings.nvjitlink").version())) < OLDEST_NVJITLINK:
        has, needs = (".".join(map(str, each)) for each in (version, OLDEST_NVJITLINK))
        raise PlatformError(
            f"nvJitLink {has} is too old to build the kernels; {needs} or later is needed, so {INSTALL_HINT}"
        )


def build(variant: Kernel, capability: tuple[int, int]) -> Binary:
    """Python to LTO-IR to a cubin.

    nvJitLink takes PTX as relocatable code, which drops `setmaxnreg` and serialises wgmma. LTO-IR
    has no such trouble.
    """
    require_tools()
    from cuda.bindings import nvjitlink

    from ssdnumba.dsl.numba_bridge import compile_to_lto

    name = architecture(capability)
    blocks_per_sm = variant.blocks_per_sm - (variant.is_tight and capability >= BLACKWELL)
    code = compile_to_lto(pkgutil.resolve_name(variant.entry), variant, name, blocks_per_sm)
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
            f"nvJitLink {'.'.join(map(str, nvjitlink.version()))} could not build {variant} for {name}; it must be"
            f" at least as new as NVVM, so {INSTALL_HINT}:\n{log.decode()}"
        ) from error
    finally:
        nvjitlink.destroy(link)
    return Binary(bytes(cubin), log.decode().strip("\0"))


def build_apart(variant: Kernel, capability: tuple[int, int]) -> bytes:
    """In a process of its own, where it holds no lock of the caller's, and Ctrl-C leaves nothing half done.

    `multiprocessing` would run the caller's main script again.
    """
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve_one_build()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(command, input=pickle.dumps((variant, capability)), env=environment, capture_output=True)
    if done.returncode:
        raise PlatformError(
            done.stderr.decode(errors="replace").strip() or f"the compiler ended with {done.returncode}"
        )
    return done.stdout[done.stdout.index(_ELF) :]  # start-up hooks may have printed


def _serve_one_build() -> None:
    gc.disable()  # Numba keeps most of the objects that it makes, so each collection would free little
    try:
        cubin = build(*pickle.load(sys.stdin.buffer)).cubin
    except PlatformError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(cubin)
    sys.stdout.flush()
    os._exit(0)  # without taking those objects apart
