"""vLLM's engine with and without the plug-in. The norm is compiled into an engine, so there are two, timed in turns."""

import importlib
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.cases import Case
from benchmarks.engine import Engine
from benchmarks.report import Measurement, Row

# vLLM has no ReplaySSM for plain Mamba-2.
MODELS = {
    "nemotron-h-8b": {"use_replayssm": True, "kv_cache_memory_bytes": 15 << 30},
    "mamba2-2.7b": {"kv_cache_memory_bytes": 24 << 30},
}
OPTIONS = {"max_model_len": 16384, "max_num_seqs": 64, "max_num_batched_tokens": 8192}
CAPTURED_SIZES = [1, 8, 32, 48, 64, 128, 256, 512]
LIKELIEST = 20
DECODE_STEPS = 512  # many, since the prefill that is subtracted varies by tens of milliseconds

_engine: Any = None  # in each of the two processes


def _import(has_plugin: bool) -> None:
    os.environ.update(SSDNUMBA_VLLM=str(int(has_plugin)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    importlib.import_module("vllm.entrypoints.llm")


def _start(name: str) -> list[list[bool]]:
    global _engine
    _engine = Engine(name, **OPTIONS, **MODELS[name], compilation_config={"cudagraph_capture_sizes": CAPTURED_SIZES})
    return _engine.in_worker("parts_on_ssdnumba")


def _likeliest_tokens() -> list[set[int]]:
    answers = _engine.generate([_engine.prompt(length) for length in (3, 300, 2000, 8200)], 1, logprobs=LIKELIEST)
    return [set(answer.outputs[0].logprobs[0]) for answer in answers]


def _take_prefills(wanted: bool) -> None:
    _engine.in_worker("take_prefills", wanted)


def _milliseconds(requests: int, length: int, tokens: int = 1) -> float:
    prompts = [_engine.prompt(length) for _ in range(requests)]
    began = time.perf_counter()
    _engine.generate(prompts, tokens)
    return (time.perf_counter() - began) * 1e3


def _decode(requests: int) -> float:
    return (_milliseconds(requests, 8, 4 + DECODE_STEPS) - _milliseconds(requests, 8, 4)) / DECODE_STEPS


JOBS: dict[str, tuple[Any, ...]] = {  # the rounds, and the call
    "prefill of 8,192": (7, _milliseconds, 1, 8192),
    "prefill of 2,048": (7, _milliseconds, 1, 2048),
    "prefill of 512": (21, _milliseconds, 1, 512),
    "decode step, batch 1": (1, _decode, 1),
    "decode step, batch 64": (1, _decode, 64),
    "48 requests, 2,000 in and 64 out": (1, _milliseconds, 48, 2000, 64),
}


def _require_agreement(stock: list[set[int]], ours: list[set[int]]) -> None:
    """Unrelated results would share none, and rounding swaps a few."""
    shared = [len(theirs & mine) for theirs, mine in zip(stock, ours, strict=True)]
    if min(shared) < LIKELIEST / 2:
        raise AssertionError(f"the engines share only {shared} of each prompt's {LIKELIEST} likeliest tokens")


def _rows(name: str) -> list[Row]:
    rows = []
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        stock, ours = engines = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
        stock.submit(_import, False), ours.submit(_import, True)
        # One at a time, since vLLM tunes its kernels by timing them.
        parts = [{*map(tuple, engine.submit(_start, name).result())} for engine in engines]
        if parts != [{(False, False)}, {(True, True)}]:
            raise AssertionError(f"the prefills and norms on ssdnumba are {parts}; vLLM's log says why")
        _require_agreement(*(engine.submit(_likeliest_tokens).result() for engine in engines))
        ways = {"stock": (stock, False), "plug-in": (ours, True), "its norm alone": (ours, False)}
        for job, (rounds, *call) in JOBS.items():
            times = defaultdict(list)
            for _ in range(1 + rounds):
                for way, (engine, takes_prefills) in ways.items():
                    engine.submit(_take_prefills, takes_prefills).result()
                    times[f"{way} ms"].append(engine.submit(*call).result())
            found = {way: statistics.median(values[1:]) for way, values in times.items()}
            rows.append(
                {"model": name, "job": job} | found | {"times as fast": found["stock ms"] / found["plug-in ms"]}
            )
    return rows


def vllm(cases: list[Case]) -> list[Measurement]:
    return [partial(_rows, case.name) for case in cases if case.name in MODELS]
