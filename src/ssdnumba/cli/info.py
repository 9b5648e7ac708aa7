"""Show the GPUs, the tools' versions, the kernel cache and anything that is missing."""

import argparse
import platform

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssdnumba import __version__
from ssdnumba.dsl import compiler
from ssdnumba.errors import PlatformError
from ssdnumba.packages import installed_version
from ssdnumba.plan.operation import HOPPER
from ssdnumba.runtime import cache, driver

GPU_PACKAGES = ("cuda-core", *cache.TOOLS)
OTHER_PACKAGES = ("numpy", "ml_dtypes", "torch", "jax", "transformers")


def add_arguments(_: argparse.ArgumentParser) -> None:
    """There are none."""


def _gpus() -> list[tuple[str, str]]:
    try:
        version = driver.checked(driver.api().cuDriverGetVersion())
        rows = [("driver", f"CUDA {version // 1000}.{version % 1000 // 10}")]
        for device in range(driver.gpu_count()):
            gpu = driver.gpu_at(device)
            backends = "hopper, portable" if gpu.capability == HOPPER else "portable"
            major, minor = gpu.capability
            rows.append(
                (f"cuda:{device}", f"{gpu.name}, sm_{major}{minor}, {gpu.multiprocessors} SMs; backends: {backends}")
            )
    except PlatformError as error:
        return [("GPU", f"none, so only the CPU backend runs: {error}")]
    return rows


def _cache() -> str:
    sizes = [entry.stat().st_size for entry in cache.entries()]
    return f"{cache.directory()}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def execute(_: argparse.Namespace) -> int:
    versions = {package: installed_version(package) for package in (*GPU_PACKAGES, *OTHER_PACKAGES)}
    rows = [("ssdnumba", __version__), ("python", platform.python_version()), *_gpus()]
    rows += [(package, version or "not installed") for package, version in versions.items()]
    rows.append(("cache", _cache()))
    try:
        compiler.require_tools()
    except PlatformError as error:
        rows.append(("missing", str(error)))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in rows:
        table.add_row(name, Text(value))
    Console().print(table)
    return 0
