"""Time every schedule that the scan's planner weighs, and fit the figures in `ops/scan/plan/timings.py` to that."""

import argparse
import pickle
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from scipy.optimize import least_squares
from scipy.special import softmax

from benchmarks import oracle
from benchmarks.cases import CASES, PREFILLS, Case, Tensors
from benchmarks.report import Row, table_of
from benchmarks.timing import device_microseconds
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dsl.language import ELEMENTS, Address
from ssdnumba.dsl.tiles.phases import starts_offset
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.scan.kernels.arguments import NO_INTERVALS
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScan
from ssdnumba.ops.scan.plan import hopper, portable, schedule
from ssdnumba.ops.scan.plan.bundlings import hopper_bundlings, portable_bundling
from ssdnumba.ops.scan.plan.choices import Choice
from ssdnumba.ops.scan.plan.estimates import expected_microseconds, microseconds
from ssdnumba.ops.scan.plan.saved import intervals_of, slot_count
from ssdnumba.ops.scan.plan.timings import H100, Timings
from ssdnumba.ops.scan.spec import Options, Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand
from ssdnumba.runtime.driver import Gpu, gpu_at
from ssdnumba.runtime.launches import WORKSPACE
from ssdnumba.runtime.program import Program
from ssdnumba.runtime.torch_views import torch_dtypes

# Each kind of chunk scan, and its operands besides the inputs.
PASSES = {
    "forward": ("out", "final_state"),
    "in a pool": ("out", "final_state", "initial_state"),
    "states": ("saved",),
    "reverse": ("out", "saved"),
    "ungating": ("out", "saved", "z", "dy", "dz"),
    "convolving": ("out", "conv_weight"),
    "convolving and saving": ("out", "saved", "conv_weight", "convolved_x"),
    "rotating": ("out", "records"),
    "portable": ("out",),
    "float32": ("out",),
}
SLOWEST_TIMED = 1.6  # times the least estimate
COMMON_ERROR_WEIGHT = 0.3  # an error that all of a trial's schedules share changes no choice among them
LOSS_WEIGHT = 5  # of the time that a wrong choice loses, beside the error of an estimate
TIE = 0.01  # estimates that are this close may fall either way
PRIOR_WEIGHT = 0.05  # it keeps a figure that no trial shows


class Trial(NamedTuple):
    kind: str
    case: Case
    lengths: tuple[int, ...] = ()  # of packed sequences

    def __str__(self) -> str:
        packing = f", {len(self.lengths)} packed up to {max(self.lengths)}" if self.lengths else ""
        return f"{self.kind}: {self.case.sizes}{packing}"


class Timed(NamedTuple):
    trial: Trial
    problem: Problem
    gpu: Gpu
    times: dict[Choice, float]


def trials() -> Iterator[Trial]:
    few_heads = [Case("", 1, seqlen, nheads) for seqlen, nheads in product((2048, 8192), (8, 24, 48, 80, 96))]
    for case in CASES.values():
        yield from (Trial(kind, case) for kind in ("forward", "states", "reverse"))
    for case in [*CASES.values()][:6] + few_heads[5:]:
        yield from (Trial(kind, case) for kind in ("ungating", "convolving", "convolving and saving", "rotating"))
    yield from (Trial(kind, case) for kind in ("forward", "in a pool") for case in few_heads)
    for kind, case in product(("portable", "float32"), (CASES["mamba2-370m"], few_heads[6])):
        yield Trial(kind, case)
    for kind, nheads, lengths in product(("in a pool", "convolving"), (24, 64, 80, 128), PREFILLS.values()):
        yield Trial(kind, Case("", 1, sum(lengths), nheads), lengths)
    for lengths in ((4096,) * 8, (512,) * 64, (30268, *[5] * 500)):
        yield Trial("forward", Case("", 1, 32768, 80), lengths)


def _tensors(trial: Trial, problem: Problem, seed: int) -> Tensors:
    case = trial.case
    tensors = case.inputs(seed, torch.float32 if trial.kind == "float32" else torch.bfloat16)
    x = tensors["x"]
    slots = slot_count(intervals_of(case.batch, case.seqlen, True, False), case.batch, 0)
    shapes = {
        "saved": (slots, *problem.state_shape[1:]),
        "conv_weight": (case.nheads * case.headdim, 4),
        "records": (case.batch, case.nheads, case.seqlen // CHUNK + 1, starts_offset(1, 2) // 2),
    }
    tensors |= {name: x.new_empty(shapes.get(name, x.shape)).normal_() for name in PASSES[trial.kind]}
    for name in tensors.keys() & {"initial_state", "final_state"}:
        tensors[name] = torch.ones(problem.state_shape, device="cuda")
    if trial.lengths:
        tensors["cu_seqlens"] = torch.tensor([0, *accumulate(trial.lengths)], device="cuda")
    return tensors


def _planned(trial: Trial, problem: Problem, tensors: Tensors) -> Builder:
    builder = Builder(gpu_at(0), results=() if trial.kind == "in a pool" else ["final_state"])
    operands = {
        name: Operand(Address(name), tuple(each.shape), each.stride(), torch_dtypes()[each.dtype])
        for name, each in tensors.items()
    }
    backend = portable if trial.kind in ("portable", "float32") else hopper
    intervals = intervals_of(problem.batch, problem.seqlen, True, False) if "saved" in tensors else NO_INTERVALS
    backend.plan_chunk_scan(builder, problem, operands, intervals, trial.kind == "reverse")
    return builder


def _run(program: Program, tensors: Tensors) -> None:
    program.run({name: each.data_ptr() for name, each in tensors.items()}, torch.cuda.current_stream().cuda_stream)


def time_schedules(trial: Trial) -> Timed:
    """Each must give the first one's result."""
    case, dtype = trial.case, torch_dtypes()[torch.float32 if trial.kind == "float32" else torch.bfloat16]
    sizes = case.batch, case.seqlen, case.nheads, case.headdim, case.ngroups, case.dstate
    problem = Problem(*sizes, len(trial.lengths) or case.batch, dtype, bool(trial.lengths), Options(dt_softplus=True))
    sets = [_tensors(trial, problem, seed) for seed in range(2)]
    with mock.patch.object(schedule, "choose_schedule", wraps=schedule.choose_schedule) as chooser:
        _planned(trial, problem, sets[0])
    choices = schedule.candidates(*chooser.call_args_list[0].args)
    times, result, first = {}, sets[0][PASSES[trial.kind][0]], None
    for choice in choices:
        if expected_microseconds(problem, choice) > SLOWEST_TIMED * expected_microseconds(problem, choices[0]):
            break
        with mock.patch.object(schedule, "choose_schedule", return_value=choice):
            builder = _planned(trial, problem, sets[0])
        workspace = {WORKSPACE: torch.empty(builder.workspace_bytes, dtype=torch.uint8, device="cuda")}
        calls = [partial(_run, Program(builder.launches, 0), tensors | workspace) for tensors in sets]
        result.fill_(torch.nan)
        calls[0]()
        first = result.clone() if first is None else first
        oracle.require_close(f"{trial}, {choice}", result, first, None, BOUNDS[dtype].outputs)
        times[choice] = device_microseconds(calls, replays=3, calls_per_graph=4)
    return Timed(trial, problem, gpu_at(0), times)


def _with_timings(timed: Timed, timings: Timings) -> list[Choice]:
    trial, problem, gpu, choices = timed
    operands = "x", *PASSES[trial.kind]
    bundlings = hopper_bundlings(problem, gpu, operands, True, timings)
    if trial.kind in ("portable", "float32"):
        bundlings = [portable_bundling(problem, gpu, operands, PortableChunkScan(ELEMENTS[problem.dtype]), timings)]
    by_shape = {(each.head_tiles, each.mixes_heads): each for each in bundlings}
    return [each._replace(bundling=by_shape[each.bundling.head_tiles, each.bundling.mixes_heads]) for each in choices]


def _residuals(timed: Timed, timings: Timings) -> list[float]:
    """The estimates' relative errors, and what a choice by them would lose."""
    longest = ceil_div(max(timed.trial.lengths, default=timed.problem.seqlen), CHUNK)
    choices, logs = _with_timings(timed, timings), np.log(list(timed.times.values()))
    estimates = np.log([microseconds(timed.problem, choice, longest, timings) for choice in choices])
    errors, chances = estimates - logs, softmax(-estimates / TIE)
    return [*errors - (1 - COMMON_ERROR_WEIGHT) * errors.mean(), LOSS_WEIGHT * (chances @ logs - logs.min())]


def fit(measured: list[Timed]) -> Timings:
    def residuals(logs: np.ndarray) -> np.ndarray:
        timings = Timings(*np.exp(logs) * H100)
        return np.concatenate([PRIOR_WEIGHT * logs, *(_residuals(timed, timings) for timed in measured)])

    logs = least_squares(residuals, np.zeros(len(H100)), loss="soft_l1", f_scale=0.03).x
    return Timings(*(float(f"{value:.3g}") for value in np.exp(logs) * H100))


def _row(timed: Timed, fitted: Timings) -> Row:
    times = list(timed.times.values())

    def chosen(timings: Timings) -> float:
        estimates = [expected_microseconds(timed.problem, each, timings) for each in _with_timings(timed, timings)]
        return times[np.argmin(estimates)]

    return {"trial": timed.trial, "best us": min(times), "chosen now": chosen(H100), "with the fit": chosen(fitted)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_timings", description=__doc__)
    parser.add_argument("times", type=Path, help="a file for the measurements. If it exists, no GPU is needed")
    path, console = parser.parse_args().times, Console()
    if not path.exists():
        found = [time_schedules(trial) for trial in track(list(trials()), "timing", console=console, transient=True)]
        path.write_bytes(pickle.dumps(found))
    measured = pickle.loads(path.read_bytes())
    fitted = fit(measured)
    console.print(table_of("schedules", [_row(timed, fitted) for timed in measured]), fitted)


if __name__ == "__main__":
    main()
