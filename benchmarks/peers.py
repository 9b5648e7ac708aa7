"""mamba-ssm's Triton kernels, when that package is installed."""

import functools
import gc
import importlib
import importlib.util
import math
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

from benchmarks.cases import Case, Tensors

CHUNK_SIZES = (128, 256)  # it gets the better one


@functools.cache
def mamba_ssm(module: str = "ssd_combined") -> Any:
    """A module of `mamba_ssm.ops.triton`, or None."""
    spec = (
        importlib.util.find_spec("mamba_ssm") if "mamba_ssm" not in sys.modules else sys.modules["mamba_ssm"].__spec__
    )
    if spec is None:
        return None
    # Its __init__ imports a compiled extension that the scan does not need, so it is not run.
    sys.modules.setdefault("mamba_ssm", importlib.util.module_from_spec(spec))
    return importlib.import_module(f"mamba_ssm.ops.triton.{module}")


def mamba_scan(tensors: Tensors, chunk_size: int) -> Any:
    return mamba_ssm().mamba_chunk_scan_combined(
        **tensors, chunk_size=chunk_size, dt_softplus=True, return_final_states=True
    )


def mamba_ssm_models() -> None:
    """Lets its models be imported. They ask for Mamba-1's compiled extension, and Mamba-2 never calls it."""
    mamba_ssm()
    if "selective_scan_cuda" not in sys.modules and importlib.util.find_spec("selective_scan_cuda") is None:
        sys.modules["selective_scan_cuda"] = ModuleType("selective_scan_cuda")


def _tuners() -> list[Any]:
    import triton

    mamba_ssm_models()
    importlib.import_module("mamba_ssm.models.mixer_seq_simple")
    mamba_ssm("mamba3.mamba3_siso_combined")
    return [each for each in gc.get_objects() if type(each) is triton.runtime.Autotuner]


def _smallest(tuner: Any) -> Any:
    """Of its configurations. The others may not fit the GPU."""
    return min(tuner.configs, key=lambda each: math.prod(each.kwargs.values()))


def without_tuning() -> None:
    """Where only its results matter, which spares minutes."""
    for tuner in _tuners():
        tuner.configs = [_smallest(tuner)]


def _compile(jobs: Sequence[Callable[[], object]], share: int, shares: int) -> None:
    """With one share of each kernel's configurations."""
    import triton

    triton.testing.do_bench = lambda call, **_: (call(), [0.0] * 3)[1]  # the timing process does its own tuning
    for index, tuner in enumerate(_tuners()):
        tuner.configs = [*tuner.configs[(share + index) % shares :: shares], _smallest(tuner)]
    for job in jobs:
        job()


def run_scan(case: Case, chunk_size: int, backward: bool) -> None:
    tensors = {name: tensor.requires_grad_(backward) for name, tensor in case.inputs(0).items()}
    y, _ = mamba_scan(tensors, chunk_size)
    if backward:
        y.backward(y.detach())


def warm_cache(jobs: Sequence[Callable[[], object]], processes: int = 8) -> None:
    """Triton takes over a minute for each size, so fill its cache from many processes."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_compile, jobs, share, processes) for share in range(processes)]:
            future.result()
