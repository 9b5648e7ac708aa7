"""The path that every operation takes: tensors, views, plan, results, launches."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssdnumba.cpu.sequences import Arrays
from ssdnumba.dtypes import BYTE, INT64, INTEGERS
from ssdnumba.indices import check_indices
from ssdnumba.layout import HOST
from ssdnumba.plan.aliasing import GIVEN_OUT, Planner, with_staged_output
from ssdnumba.plan.plan import Plan
from ssdnumba.problem import INDEX_TENSORS, Options
from ssdnumba.runtime.driver import gpu_at, is_capturing, on_device
from ssdnumba.runtime.frameworks import Framework, Tensors, Views, framework_of
from ssdnumba.runtime.program import Pointers, Program
from ssdnumba.runtime.steps import WORKSPACE
from ssdnumba.runtime.views import Description, View, as_numpy, layout_of, view_any

CACHED_PLANS = 512


@dataclass(frozen=True, eq=False)
class Operation:
    plan: Planner
    on_cpu: Callable[[Any, Arrays], None]  # takes the plan's problem


class _Prepared:
    """All that follows from the tensors' layouts and the options, kept for the next call like this one."""

    def __init__(
        self,
        operation: Operation,
        names: tuple[str, ...],
        descriptions: tuple[Description, ...],
        options: Options,
        staged: bool,
    ) -> None:
        self.layouts = {
            name: layout_of(name, description) for name, description in zip(names, descriptions, strict=True)
        }
        self.device, self.staged = self.layouts[names[0]].device, staged
        gpu = None if self.device == HOST else gpu_at(self.device)
        self.plan = operation.plan(self.layouts, options, gpu)
        if staged and gpu is not None:
            self.plan = with_staged_output(operation.plan, self.layouts, options, gpu)
        self.indices = [name for name in INDEX_TENSORS if name in self.layouts]
        self._ranges = [(name, *layout.byte_range) for name, layout in self.layouts.items() if name != "out"]
        self._out_range = self.layouts["out"].byte_range if "out" in self.layouts else None

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.plan.steps, self.device)

    def output_overlaps_an_input(self, pointers: Pointers) -> bool:
        if self._out_range is None:
            return False
        low, high = pointers["out"] + self._out_range[0], pointers["out"] + self._out_range[1]
        return any(pointers[name] + first < high and low < pointers[name] + last for name, first, last in self._ranges)


_prepare = functools.lru_cache(CACHED_PLANS)(_Prepared)


def _as_array(indices: Any) -> Any:
    if not isinstance(indices, list | tuple):
        return indices
    return np.array(indices) if indices else np.empty(0, INT64)


def _ready_for_upload(name: str, view: View) -> View:
    """Indices on the host become dense and int64."""
    _, _, _, device, _, _ = view[0]
    if device == HOST and (array := as_numpy(name, view)).dtype in INTEGERS:
        return view_any(name, array.astype(INT64, order="C"), 0)
    return view


def _view_tensors(framework: Framework, tensors: Tensors) -> Views:
    indices = {name: _as_array(given) for name in INDEX_TENSORS if (given := tensors.get(name)) is not None}
    if not indices:
        return framework.views(tensors)
    views = framework.views(tensors | indices)
    return views | {name: _ready_for_upload(name, views[name]) for name in indices}


def _check_index_values(framework: Framework, prepared: _Prepared, views: Views, pointers: Pointers) -> None:
    wait_for_gpu = framework.device != HOST and os.environ.get("SSDNUMBA_CHECK") == "1"
    if wait_for_gpu:
        with on_device(framework.device):
            wait_for_gpu = not is_capturing(framework.stream)
    if visible := [name for name in prepared.indices if wait_for_gpu or prepared.layouts[name].device == HOST]:
        one_pool = "final_state" in pointers and pointers["final_state"] == pointers.get("initial_state")
        check_indices({name: as_numpy(name, views[name]) for name in visible}, prepared.layouts, one_pool)


def _read(
    framework: Framework, operation: Operation, tensors: Tensors, options: Options
) -> tuple[Views, Pointers, _Prepared]:
    views = _view_tensors(framework, tensors)
    descriptions, addresses, _ = zip(*views.values(), strict=True)
    names = tuple(views)
    pointers = dict(zip(names, addresses, strict=True))
    prepared = _prepare(operation, names, descriptions, options, False)
    if prepared.output_overlaps_an_input(pointers):
        prepared, pointers[GIVEN_OUT] = _prepare(operation, names, descriptions, options, True), pointers["out"]
    if prepared.indices:
        _check_index_values(framework, prepared, views, pointers)
    return views, pointers, prepared


def plan_call(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Plan:
    return _read(framework_of(*next(iter(tensors.items())), stream), operation, tensors, options)[-1].plan


def run_call(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Tensors:
    """Returns `tensors` with the results that were allocated. The first tensor decides the framework."""
    return run_in(framework_of(*next(iter(tensors.items())), stream), operation, tensors, options)


def run_in(framework: Framework, operation: Operation, tensors: Tensors, options: Options) -> Tensors:
    views, pointers, prepared = _read(framework, operation, tensors, options)
    plan, results = prepared.plan, {}
    for name, (shape, dtype) in plan.results.items():
        results[name], pointers[name] = framework.empty(shape, dtype)
    if framework.device == HOST:
        views |= {name: view_any(name, result, 0) for name, result in results.items()}
        _run_on_cpu(operation, prepared, {name: as_numpy(name, view) for name, view in views.items()})
    elif plan.steps:
        if plan.workspace_bytes:
            # Freeing it on return is safe: the allocator reuses it only later in the same stream.
            _workspace, pointers[WORKSPACE] = framework.empty((plan.workspace_bytes,), BYTE)
        prepared.program.run(pointers, framework.stream)
    for name, result in results.items():
        if tensors.get(name) is None:  # a staged `out` is not the caller's
            tensors[name] = framework.hand_over(result)
    return tensors


def _run_on_cpu(operation: Operation, prepared: _Prepared, arrays: Arrays) -> None:
    staged = {"out": np.empty_like(arrays["out"])} if prepared.staged else {}
    with np.errstate(all="ignore"):  # as on the GPU, overflow and NaN show in the result
        operation.on_cpu(prepared.plan.problem, arrays | staged)
    if staged:
        arrays["out"][...] = staged["out"]
