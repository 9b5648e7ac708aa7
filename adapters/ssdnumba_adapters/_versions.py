"""Refuses a framework that is older than its extra asks for. Pip cannot, if it was installed without that extra."""

import re
from types import ModuleType

from ssdnumba import PlatformError

OLDEST = {"torch": (2, 11), "jax": (0, 10), "transformers": (5, 17)}


def series_of(framework: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(framework.__version__))[:2]))


def require_supported(framework: ModuleType) -> None:
    name, version = framework.__name__, str(framework.__version__)
    if series_of(framework) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise PlatformError(f"{name} {version} is too old for ssdnumba's adapters; {oldest} or later is needed")
