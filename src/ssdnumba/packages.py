"""Imports NVIDIA's packages when they are first needed, and says what to install if that fails."""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

from ssdnumba.errors import PlatformError

INSTALL_HINT = (
    'install the GPU support with: pip install "ssdnumba[cu13]", or "ssdnumba[cu12]" for a driver before 580.'
    " Name torch in the same command, so that pip picks versions that fit both"
)


@functools.cache
def cuda_module(name: str) -> Any:
    """Ctrl-C reaches only the main thread, so on another it cannot leave a module half imported."""
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(importlib.import_module, name).result()
    except ImportError as error:
        raise PlatformError(f"{name} cannot be imported ({error}); {INSTALL_HINT}") from error


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
