"""Whole models, of `transformers` and of mamba-ssm: on the peer's kernels, and under `enable()`."""

import functools
import gc
import importlib.util
import inspect
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.progress import track

from benchmarks import oracle, peers
from benchmarks.cases import Case
from benchmarks.libraries import HYBRID, LAYERS, MambaSSM, Model, Transformers, tokens
from benchmarks.report import Measurement, Row
from benchmarks.timing import Call, busy_microseconds, device_microseconds, wall_microseconds
from ssdnumba_adapters import mamba_ssm as mamba_ssm_adapter
from ssdnumba_adapters import transformers as transformers_adapter

PEER, OURS = "peer", "ssdnumba"
PEER_PACKAGES = "mamba_ssm", "causal_conv1d"
SMALL, NEW_TOKENS = (2, 512), 64
# Random layers magnify rounding: at full depth, every stack's logits are 0.7 from float32's. So two layers are checked.
CHECKED_LAYERS, AGREEMENT = 2, 3e-2

Stacks = dict[str, ProcessPoolExecutor]


class Job(NamedTuple):
    name: str
    prepare: Callable[[Model, torch.Tensor], Call]
    shape: tuple[int, int]
    is_a_graph: bool = False
    checkpoints: bool = False
    compiles_blocks: bool = False
    has_peer: bool = True  # not where `torch.compile` would have to trace its Triton kernels
    is_eager: bool = True  # so its device time may be shorter


Timer = Callable[[str, Job, Call], Row]


def _set_up(stack: str) -> None:
    """`transformers` chooses its kernels when it is imported, so each stack has a process of its own."""
    if stack == PEER:
        peers.mamba_ssm_models()
        torch.compiler.config.recompile_limit = 64  # its norms meet every job's shapes and dtypes
    else:
        sys.modules.update(dict.fromkeys(PEER_PACKAGES))
    from transformers.models.mamba2 import modeling_mamba2

    for function in (modeling_mamba2.mamba2_split_conv1d_scan_combined, modeling_mamba2.causal_conv1d_fn):
        source = inspect.getclosurevars(function).nonlocals["implementation"].__module__
        if source.startswith(PEER_PACKAGES) != (stack == PEER):
            raise RuntimeError(f"under {stack}, {function.__name__} is that of {source}")
    if stack == OURS:
        transformers_adapter.enable()
        del sys.modules["mamba_ssm"]
        if importlib.util.find_spec("mamba_ssm"):
            mamba_ssm_adapter.enable()


@functools.lru_cache(1)
def _model(stack: str, library: type[Model], case: Case) -> Model:
    """The peer's norms in `transformers` are compiled, since they are a dozen of torch's kernels each."""
    built = library(case)
    for module in built.model.modules() if stack == PEER and library is Transformers else ():
        if "RMSNorm" in type(module).__name__:
            module.compile()
    return built


def _training(built: Model, ids: torch.Tensor) -> Call:
    def step() -> None:
        built.model.zero_grad()
        built.loss(ids).backward()

    built.model.train()
    step()
    if not torch.stack([parameter.grad.isfinite().all() for parameter in built.model.parameters()]).all():
        raise AssertionError("a gradient is not finite")
    return step


def _prefill(built: Model, ids: torch.Tensor) -> Call:
    return torch.no_grad()(lambda: built.prefill(ids))


@torch.no_grad()
def _decode(built: Model, ids: torch.Tensor) -> Call:
    return torch.no_grad()(built.step(tokens(*SMALL), ids))


def _generation(built: Model, ids: torch.Tensor, static: bool = False) -> Call:
    return built.generation(ids, NEW_TOKENS, static)


def _wall_time(stack: str, job: Job, call: Call) -> Row:
    """The memory counts the weights, and their gradients."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    took = device_microseconds([call], calls_per_graph=1) if job.is_a_graph else wall_microseconds(call, calls=3)
    return {f"{stack} ms": took / 1e3, f"{stack} GiB": torch.cuda.max_memory_allocated() / 2**30}


def _device_time(stack: str, _: Job, call: Call) -> Row:
    return {f"{stack}, device ms": busy_microseconds(call) / 1e3}


def _run(timer: Timer, stack: str, library: type[Model], case: Case, job: Job) -> Row:
    built = _model(stack, library, case)
    model: Any = built.model.eval()
    if job.checkpoints:
        model.gradient_checkpointing_enable()
    for block in model.base_model.layers if job.compiles_blocks else ():
        block.compile()
    call = job.prepare(built, tokens(*job.shape))
    call()
    row = timer(stack, job, call)
    model.zero_grad()
    if job.checkpoints or job.compiles_blocks:
        _model.cache_clear()
    return row


def _leave_room() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _measure(timer: Timer, stacks: Stacks, library: type[Model], case: Case, job: Job) -> Row:
    row: Row = {"model": case.name, "of": library.name, "job": job.name, "tokens": "{} x {}".format(*job.shape)}
    for stack, process in stacks.items():
        if (stack == OURS or job.has_peer) and (timer is _wall_time or job.is_eager):
            row |= process.submit(_run, timer, stack, library, case, job).result()
            process.submit(_leave_room).result()
    return row


@torch.no_grad()
def _logits(library: type[Model], case: Case, is_plain: bool = False) -> Any:
    """Of a decode step after a prefill. `is_plain` is for `transformers` on torch alone."""
    if is_plain:
        transformers_adapter.disable()
    built = library(case, CHECKED_LAYERS)
    built.model.eval()
    logits = built.step(tokens(*SMALL), tokens(SMALL[0], 1))().double().cpu().numpy()
    if is_plain:
        transformers_adapter.enable()
    return logits


def _compare(stacks: Stacks, library: type[Model], case: Case) -> Row:
    found = {stack: process.submit(_logits, library, case).result() for stack, process in stacks.items()}
    want = found.pop(PEER) if library is MambaSSM else stacks[OURS].submit(_logits, library, case, True).result()
    row: Row = {"model": case.name, "of": library.name, "job": "logits"}
    for stack, got in found.items():
        row[f"{stack} error"] = oracle.require_close(
            stack, torch.from_numpy(got), torch.from_numpy(want), None, AGREEMENT
        )
    return row


def _jobs(library: type[Model], case: Case) -> list[Job]:
    """The large sizes come first, since Triton tunes mamba-ssm's kernels for those that it sees first."""
    is_small = case.name == "mamba2-370m"
    training = Job("training", _training, (8 if is_small else 2, 2048))
    prefill = Job("prefill", _prefill, (case.batch, case.seqlen))
    jobs = [training, prefill]
    if case.name != HYBRID:  # whose cache of keys grows at each step
        jobs += [
            Job("decode, as a CUDA graph", _decode, (batch, 1), is_a_graph=True, is_eager=False) for batch in (1, 64)
        ]
    if is_small:
        jobs += [
            training._replace(shape=SMALL),
            Job(f"generate {NEW_TOKENS}", _generation, (1, SMALL[1])),
            Job(
                f"generate {NEW_TOKENS}, static",
                partial(_generation, static=True),
                (1, SMALL[1]),
                is_eager=False,
                has_peer=library is MambaSSM,
            ),
        ]
    if is_small and library is Transformers:
        jobs += [
            job._replace(name=f"{job.name}, compiled", compiles_blocks=True, has_peer=False)
            for job in (training, prefill)
        ]
        jobs += [Job("training, checkpointed", _training, prefill.shape, checkpoints=True)]
    return jobs


def _warm(library: type[Model], case: Case) -> None:
    built, ids = library(case, CHECKED_LAYERS), tokens(*SMALL)
    _training(built, ids)
    built.model.eval()
    _decode(built, ids[:, :1])()


def _each_model(cases: list[Case], has_peer: bool) -> list[tuple[type[Model], Case]]:
    pairs = [
        (library, case) for case in cases for library in (Transformers, MambaSSM) if case.name in (*LAYERS, HYBRID)
    ]
    return [(library, case) for library, case in pairs if library is Transformers or (has_peer and case.name != HYBRID)]


def warming_jobs(cases: list[Case]) -> list[Call]:
    return [partial(_warm, *each) for each in _each_model(cases, has_peer=True)]


def models(cases: list[Case]) -> list[Measurement]:
    has_peer, context = all(map(importlib.util.find_spec, PEER_PACKAGES)), multiprocessing.get_context("spawn")
    stacks = {stack: ProcessPoolExecutor(1, context) for stack in (*[PEER] * has_peer, OURS)}
    for started in [process.submit(_set_up, stack) for stack, process in stacks.items()]:
        started.result()
    each_model = _each_model(cases, has_peer)
    jobs = [(library, case, job) for library, case in each_model for job in _jobs(library, case)]
    # All wall times come first, since launches stay slower in a process that has once been profiled.
    rows = [_measure(_wall_time, stacks, *each) for each in track(jobs, "wall times", transient=True)]

    def with_device_time(index: int) -> Row:
        return rows[index] | _measure(_device_time, stacks, *jobs[index])

    return [
        *(partial(with_device_time, index) for index in range(len(jobs))),
        *(partial(_compare, stacks, *each) for each in each_model),
    ]
