"""Whole models in `transformers`: as it comes, with mamba-ssm and causal-conv1d, and under `enable()`."""

import functools
import gc
import importlib.util
import inspect
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks import oracle, peers
from benchmarks.cases import Case
from benchmarks.layer import mamba2_config
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, wall_microseconds
from ssdnumba_adapters import transformers as adapter

PLAIN, PEER, OURS = "transformers", "mamba-ssm", "ssdnumba"
PEER_PACKAGES = "mamba_ssm", "causal_conv1d"
LAYERS = {"mamba2-370m": 48, "mamba2-2.7b": 64}
UNCHECKPOINTED_BATCH = {"mamba2-370m": 8, "mamba2-2.7b": 2}
VOCABULARY = 50288
SMALL = 2, 512  # batch and tokens that fit without any kernels
# Random layers magnify rounding: at full depth, every stack's logits are 0.7 from float32's. So two layers are checked.
CHECKED_LAYERS, AGREEMENT = 2, 3e-2

Job = Callable[[Any, torch.Tensor], float]  # from a model and tokens to microseconds
Stacks = dict[str, ProcessPoolExecutor]


def _set_up(stack: str) -> None:
    """`transformers` chooses its kernels when it is imported, so each stack has a process of its own."""
    if stack == PEER:
        peers.mamba_ssm()
    else:
        sys.modules.update(dict.fromkeys(PEER_PACKAGES))
    from transformers.models.mamba2 import modeling_mamba2

    for function in (modeling_mamba2.mamba2_split_conv1d_scan_combined, modeling_mamba2.causal_conv1d_fn):
        source = inspect.getclosurevars(function).nonlocals["implementation"].__module__
        if source.startswith(PEER_PACKAGES) != (stack == PEER):
            raise RuntimeError(f"under {stack}, {function.__name__} is that of {source}")
    if stack == OURS:
        adapter.enable()


def _build(case: Case, layers: int) -> Any:
    from transformers import AutoModelForCausalLM

    config = mamba2_config(case, num_hidden_layers=layers, vocab_size=VOCABULARY, tie_word_embeddings=True)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@functools.lru_cache(1)
def _model(case: Case) -> Any:
    return _build(case, LAYERS[case.name])


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).cuda()


def _training(model: Any, ids: torch.Tensor, checkpointed: bool = True) -> float:
    def step() -> None:
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()

    model.train()
    (model.gradient_checkpointing_enable if checkpointed else model.gradient_checkpointing_disable)()
    took = wall_microseconds(step, calls=3)
    if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        raise AssertionError("a gradient is not finite")
    return took


@torch.no_grad()
def _prefilled(model: Any, ids: torch.Tensor) -> Any:
    return model.eval()(ids, use_cache=True, logits_to_keep=1).cache_params


def _prefill(model: Any, ids: torch.Tensor) -> float:
    return wall_microseconds(partial(_prefilled, model, ids), calls=3)


@torch.no_grad()
def _decode(model: Any, ids: torch.Tensor, in_a_graph: bool = False) -> float:
    cache = _prefilled(model, _tokens(*SMALL))
    cache.reorder_cache(torch.zeros(len(ids), dtype=torch.int64))
    torch.cuda.reset_peak_memory_stats()
    step = partial(model, ids, cache_params=cache, use_cache=True)
    return device_microseconds([step], calls_per_graph=1) if in_a_graph else wall_microseconds(step)


def _time_and_peak(case: Case, job: Job, shape: tuple[int, int]) -> tuple[float | str, float | None]:
    """The memory counts the weights, and their gradients."""
    model = _model(case)
    torch.cuda.reset_peak_memory_stats()
    try:
        return job(model, _tokens(*shape)) / 1e3, torch.cuda.max_memory_allocated() / 2**30
    except torch.OutOfMemoryError:
        return "out of memory", None


def _leave_room(case: Case) -> None:
    _model(case).zero_grad()
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def _logits(case: Case) -> Any:
    """Of a decode step after a prefill."""
    model = _build(case, CHECKED_LAYERS)
    cache = _prefilled(model, _tokens(*SMALL))
    return model(_tokens(SMALL[0], 1), cache_params=cache, use_cache=True).logits.double().cpu().numpy()


def _in_each(stacks: Stacks, case: Case, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    found = {}
    for stack, process in stacks.items():
        found[stack] = process.submit(function, case, *arguments).result()
        process.submit(_leave_room, case).result()
    return found


def _measure(stacks: Stacks, case: Case, name: str, job: Job, shape: tuple[int, int]) -> Row:
    found = _in_each(stacks, case, _time_and_peak, job, shape)
    return (
        {"model": case.name, "job": name, "tokens": f"{shape[0]} x {shape[1]}"}
        | {f"{stack} ms": took for stack, (took, _) in found.items()}
        | {f"{stack} GiB": peak for stack, (_, peak) in found.items()}
    )


def _compare(stacks: Stacks, case: Case) -> Row:
    logits = {stack: torch.from_numpy(each) for stack, each in _in_each(stacks, case, _logits).items()}
    plain = logits.pop(PLAIN)
    errors = {
        f"{stack} error": oracle.require_close(stack, each, plain, None, AGREEMENT) for stack, each in logits.items()
    }
    return {"model": case.name, "job": "logits"} | errors


def _jobs(case: Case) -> list[tuple[str, Job, tuple[int, int]]]:
    """The large sizes come first, since Triton tunes mamba-ssm's kernels for those that it sees first."""
    large = case.batch, case.seqlen
    return [
        ("training, checkpointed", _training, large),
        ("training, checkpointed", _training, SMALL),
        ("training", partial(_training, checkpointed=False), (UNCHECKPOINTED_BATCH[case.name], 2048)),
        ("prefill", _prefill, large),
        ("prefill", _prefill, SMALL),
        ("decode", _decode, (1, 1)),
        *(("decode, as a CUDA graph", partial(_decode, in_a_graph=True), (batch, 1)) for batch in (1, 64)),
    ]


def models(cases: list[Case]) -> list[Measurement]:
    has_peer, context = all(map(importlib.util.find_spec, PEER_PACKAGES)), multiprocessing.get_context("spawn")
    stacks = {stack: ProcessPoolExecutor(1, context) for stack in (PLAIN, *[PEER] * has_peer, OURS)}
    for started in [process.submit(_set_up, stack) for stack, process in stacks.items()]:
        started.result()
    measurements: list[Measurement] = []
    for case in filter(lambda case: case.name in LAYERS, cases):
        measurements += [
            *(partial(_measure, stacks, case, *job) for job in _jobs(case)),
            partial(_compare, stacks, case),
        ]
    return measurements
