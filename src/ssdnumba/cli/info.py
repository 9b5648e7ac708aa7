"""Show the GPUs, the tools, the frameworks and whether their adapters would work, and the kernel cache."""

import argparse
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssdnumba import __version__
from ssdnumba.dsl import compiler
from ssdnumba.errors import PlatformError
from ssdnumba.packages import installed_version
from ssdnumba.plan.operation import HOPPER
from ssdnumba.runtime import cache, driver

TOOLS = ("cuda-core", *cache.TOOLS, "numpy", "ml_dtypes")
ADAPTERS = {"torch": "torch", "jax": "jax", "transformers": "transformers", "mamba-ssm": "mamba_ssm", "vllm": "vllm"}
OTHER_FRAMEWORKS = ("megatron-core", "cupy", "cupy-cuda12x", "cupy-cuda13x")  # Megatron goes with mamba-ssm's adapter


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


def _framework(package: str) -> tuple[str, str]:
    """Another process tries the adapter, since importing a mismatched extension can crash."""
    if (version := installed_version(package)) is None:
        return package, "not installed"
    command = sys.executable, "-P", "-m", "ssdnumba_adapters._probe", ADAPTERS[package]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace")
    verdict = probe.stdout.partition("\0")[2].strip() or f"importing it ends the process with status {probe.returncode}"
    return package, f"{version}; {verdict}"


def _cache() -> str:
    sizes = [entry.stat().st_size for entry in cache.entries()]
    return f"{cache.directory()}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def execute(_: argparse.Namespace) -> int:
    rows = [("ssdnumba", __version__), ("python", platform.python_version()), *_gpus()]
    rows += [(package, installed_version(package) or "not installed") for package in TOOLS]
    with ThreadPoolExecutor() as threads:
        rows += threads.map(_framework, ADAPTERS)
    rows += [(package, version) for package in OTHER_FRAMEWORKS if (version := installed_version(package))]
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
