"""mamba-ssm's Triton kernels, when that package is installed."""

import functools
import importlib
import importlib.util
import multiprocessing
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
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


def _compile(case: Case, chunk_size: int, backward: bool) -> None:
    import triton

    triton.testing.do_bench = lambda call, **_: (call(), [0.0] * 3)[1]  # the timing process does its own tuning
    tensors = {name: tensor.requires_grad_(backward) for name, tensor in case.inputs(0).items()}
    y, _ = mamba_scan(tensors, chunk_size)
    if backward:
        y.backward(y.detach())


def warm_cache(cases: Iterable[Case], backward: bool) -> None:
    """Triton takes over a minute for each size, so fill its cache from many processes."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_compile, case, chunk, backward) for case in cases for chunk in CHUNK_SIZES]:
            future.result()
