"""The path that every operation takes: tensors, views, plan, results, launches."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssdnumba.cpu.sequences import Arrays
from ssdnumba.dtypes import INT64
from ssdnumba.indices import check_indices
from ssdnumba.layout import HOST, META, Layout, dense_strides
from ssdnumba.plan.aliasing import Planner, given, with_copied_inputs
from ssdnumba.plan.plan import Plan
from ssdnumba.problem import INDEX_TENSORS, WRITTEN_TENSORS, Options
from ssdnumba.runtime.driver import gpu_at, is_capturing, on_device
from ssdnumba.runtime.frameworks import AnyProducer, CuPy, Framework, Pointers, Tensors, stream_handle
from ssdnumba.runtime.lifetimes import keep_until_done
from ssdnumba.runtime.overlaps import Overlaps
from ssdnumba.runtime.program import Program
from ssdnumba.runtime.steps import WORKSPACE
from ssdnumba.runtime.torch_framework import Torch
from ssdnumba.runtime.views import Description, as_numpy, device_of, is_instance, layout_of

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
        copied: tuple[str, ...],
    ) -> None:
        self.layouts = {
            name: layout_of(name, description) for name, description in zip(names, descriptions, strict=True)
        }
        self.device, self.copied, self.places = self.layouts[names[0]].device, copied, dict[str, int]()
        gpu = gpu_at(self.device) if self.device >= 0 else None
        if copied and gpu is not None:
            self.plan, self.places = with_copied_inputs(operation.plan, self.layouts, options, gpu, copied)
        else:
            self.plan = operation.plan(
                self.layouts, options._replace(backend=None) if self.device == META else options, gpu
            )
        self.indices = [name for name in INDEX_TENSORS if name in self.layouts]
        self.written = [name for name in WRITTEN_TENSORS if name in self.layouts and self.device != META]
        self.overlaps = Overlaps(self.layouts, self.written, {"final_state": "initial_state"})
        self.program: Program | None = None  # `cached_property` has one lock for all instances before Python 3.12


_prepare = functools.lru_cache(CACHED_PLANS)(_Prepared)


def _framework_of(name: str, x: Any, stream: Any) -> Framework:
    handle = None if stream is None else stream_handle(stream)
    if is_instance(x, "torch", "Tensor"):
        return Torch(x, x.get_device() if x.is_cuda else device_of(name, x), handle)
    if isinstance(x, np.ndarray):
        return Framework(HOST, 0)
    return CuPy(x, handle) if is_instance(x, "cupy", "ndarray") else AnyProducer(x, device_of(name, x), handle)


def _check_index_values(framework: Framework, prepared: _Prepared, pointers: Pointers) -> None:
    layouts, wait_for_gpu = prepared.layouts, framework.device >= 0 and os.environ.get("SSDNUMBA_CHECK") == "1"
    if wait_for_gpu:
        with on_device(framework.device):
            wait_for_gpu = not is_capturing(framework.stream)
    if visible := [name for name in prepared.indices if wait_for_gpu or layouts[name].device == HOST]:
        one_pool = "final_state" in prepared.written and pointers["final_state"] == pointers.get("initial_state")
        check_indices({name: as_numpy(layouts[name], pointers[name]) for name in visible}, layouts, one_pool)


def _read(framework: Framework, operation: Operation, tensors: Tensors, options: Options) -> tuple[Pointers, _Prepared]:
    for name in INDEX_TENSORS:
        if isinstance(indices := tensors.get(name), list | tuple | range):
            tensors[name] = np.array(indices) if indices else np.empty(0, INT64)
    descriptions, pointers = framework.read(tensors)
    key = operation, tuple(pointers), tuple(descriptions), options
    prepared = _prepare(*key, ())
    if prepared.written and (overwritten := prepared.overlaps.overwritten_inputs(pointers)):
        prepared = _prepare(*key, overwritten)
    if prepared.indices:
        _check_index_values(framework, prepared, pointers)
    return pointers, prepared


def _plan(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Plan:
    return _read(_framework_of(*next(iter(tensors.items())), stream), operation, tensors, options)[-1].plan


def _run(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Tensors:
    return run_in(_framework_of(*next(iter(tensors.items())), stream), operation, tensors, options)


_hidden: dict[Any, Any] = {}


def outside_torch_compile(function: Any) -> Any:
    """It would trace addresses and ctypes. This breaks its graph instead."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _hidden:
        _hidden[function] = sys.modules["torch"].compiler.disable(function, reason="use ssdnumba_adapters.torch")
    return _hidden[function]


def plan_call(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Plan:
    plan: Plan = outside_torch_compile(_plan)(operation, tensors, options, stream)
    return plan


def run_call(operation: Operation, tensors: Tensors, options: Options, stream: Any) -> Tensors:
    """Returns `tensors` with the results that were allocated. The first tensor decides the framework."""
    outside_torch_compile(_run)(operation, tensors, options, stream)
    return tensors


def run_in(framework: Framework, operation: Operation, tensors: Tensors, options: Options) -> Tensors:
    pointers, prepared = _read(framework, operation, tensors, options)
    results = {}
    for name, (shape, dtype) in prepared.plan.results.items():
        results[name], pointers[name] = framework.empty(shape, dtype)
    if prepared.written and (torch := sys.modules.get("torch")):
        # Autograd then notices if it had saved the old values.
        written = [tensors[name] for name in prepared.written if isinstance(tensors[name], torch.Tensor)]
        torch.autograd.graph.increment_version(written)
    if framework.device == HOST:
        _run_on_cpu(operation, prepared, pointers)
    elif prepared.plan.steps:
        _run_on_gpu(framework, prepared, pointers)
    for name, result in results.items():
        tensors[name] = framework.hand_over(result)
    return tensors


def _run_on_gpu(framework: Framework, prepared: _Prepared, pointers: Pointers) -> None:
    if prepared.program is None:
        prepared.program = Program(prepared.plan.steps, prepared.device)
    if size := prepared.plan.workspace_bytes:
        _workspace, pointers[WORKSPACE] = framework.workspace(size)
    for name in prepared.copied:
        pointers[given(name)], pointers[name] = pointers[name], pointers[WORKSPACE] + prepared.places[name]
    try:
        prepared.program.run(pointers, framework.stream)
    finally:
        if framework.borrows:
            keep_until_done(framework.owners, framework.device, framework.stream)


def _run_on_cpu(operation: Operation, prepared: _Prepared, pointers: Pointers) -> None:
    arrays = {name: as_numpy(layout, pointers[name]) for name, layout in prepared.layouts.items()}
    arrays |= {name: arrays[name].copy() for name in prepared.copied}
    for name, (shape, dtype) in prepared.plan.results.items():
        arrays[name] = as_numpy(Layout(shape, dense_strides(shape), dtype, HOST, 0, True), pointers[name])
    with np.errstate(all="ignore"):  # as on the GPU, overflow and NaN show in the result
        operation.on_cpu(prepared.plan.problem, arrays)
