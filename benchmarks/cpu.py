"""The CPU backend beside the PyTorch fallback of `transformers`."""

import inspect
import time
import tracemalloc
from collections.abc import Callable

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row

CASE = Case("cpu", 1, 2048, 32)


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _against_fallback() -> Row:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    tensors = CASE.inputs(0, torch.float32, device="cpu")
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    tracemalloc.start()  # NumPy reports its buffers to it, the results included
    results = ssdnumba.ssd(**arrays, dt_softplus=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    oracle.check_forward(tensors, *map(torch.from_numpy, results))
    ours = sorted(_seconds(lambda: ssdnumba.ssd(**arrays, dt_softplus=True)) for _ in range(5))[2]
    x, fallback = tensors.pop("x"), inspect.unwrap(mamba2_chunk_scan)
    theirs = _seconds(lambda: fallback(x, **tensors, chunk_size=256, dt_softplus=True, return_final_states=True))
    return {
        "case": f"float32, {CASE.sizes}",
        "ssdnumba ms": ours * 1e3,
        "transformers ms": theirs * 1e3,
        "times as fast": theirs / ours,
        "peak MiB": peak / 2**20,
    }


def cpu(_: list[Case]) -> list[Measurement]:
    return [_against_fallback]
