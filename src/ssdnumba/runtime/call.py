"""The path that every operation takes: tensors, views, plan, results, launches."""

import functools
import os
import sys
import typing
from typing import Any

import numpy as np

from ssdnumba.dsl.language import Kernel
from ssdnumba.errors import GpuMemoryError
from ssdnumba.layout import HOST, META, Layouts
from ssdnumba.runtime.driver import Gpu, gpu_at, is_capturing, on_device
from ssdnumba.runtime.frameworks import AnyProducer, CuPy, Framework, Pointers, Tensors, stream_handle
from ssdnumba.runtime.launches import WORKSPACE
from ssdnumba.runtime.lifetimes import keep_until_done
from ssdnumba.runtime.loader import load, loaded
from ssdnumba.runtime.overlaps import Overlaps
from ssdnumba.runtime.plan import Plan
from ssdnumba.runtime.program import Program
from ssdnumba.runtime.torch_framework import Torch, shortcuts
from ssdnumba.runtime.views import Description, as_numpy, device_of, is_instance, layout_of
from ssdnumba.spec.indices import array_of, check_indices
from ssdnumba.spec.op_spec import OpSpec

CACHED_PLANS = 512
_SEQUENCES = list, tuple, range


class Plannable(typing.Hashable, typing.Protocol):
    spec: OpSpec

    def plan(self, layouts: Layouts, options: Any, gpu: Gpu | None, overwritten: tuple[str, ...] = ()) -> Plan: ...
    def backward_kernels(self, layouts: Layouts, options: Any, gpu: Gpu) -> list[Kernel]: ...


class _Prepared:
    """All that follows from the tensors' layouts and the options, kept for the next call like this one."""

    def __init__(
        self,
        operation: Plannable,
        names: tuple[str, ...],
        descriptions: tuple[Description, ...],
        options: Any,
        overwritten: tuple[str, ...],
    ) -> None:
        spec, self.layouts = operation.spec, dict(zip(names, map(layout_of, names, descriptions), strict=True))
        self.device = self.layouts[spec.leader].device
        self.plan = operation.plan(
            self.layouts, options, gpu_at(self.device) if self.device >= 0 else None, overwritten
        )
        self.indices = [name for name in spec.indices if name in self.layouts]
        self.host_indices = [name for name in self.indices if self.layouts[name].device == HOST]
        self.written = [name for name in names if spec.args[name].written and self.device != META]
        self.overlaps = Overlaps(spec, self.layouts)
        self.program: Program | None = None  # `cached_property` has one lock for all instances before Python 3.12


_prepare = functools.lru_cache(CACHED_PLANS)(_Prepared)
_last: dict[Plannable, tuple[Any, _Prepared]] = {}
_NO_CALL: Any = None, None


def forget_plans() -> None:
    _prepare.cache_clear()
    _last.clear()


def _framework_of(name: str, arguments: Tensors) -> Framework:
    x: Any = arguments.get(name)
    stream = arguments.get("stream")
    handle = None if stream is None else stream_handle(stream)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return Torch(x.get_device() if x.is_cuda else device_of(name, x), handle)
    if isinstance(x, np.ndarray):
        return Framework(HOST, 0)
    return CuPy(x, handle) if is_instance(x, "cupy", "ndarray") else AnyProducer(x, device_of(name, x), handle)


def _check_index_values(framework: Framework, spec: OpSpec, prepared: _Prepared, pointers: Pointers) -> None:
    layouts, visible = prepared.layouts, prepared.host_indices
    if framework.device >= 0 and os.environ.get("SSDNUMBA_CHECK") == "1":
        with on_device(framework.device):
            visible = visible if is_capturing(framework.stream) else prepared.indices
    if visible:
        check_indices(spec, {name: as_numpy(layouts[name], pointers[name]) for name in visible}, layouts, pointers)


def _read(framework: Framework, operation: Plannable, arguments: Tensors, options: Any) -> tuple[Pointers, _Prepared]:
    spec = operation.spec
    for name in spec.indices:
        if (indices := arguments.get(name)) is not None and isinstance(indices, _SEQUENCES):
            arguments = arguments | {name: array_of(name, indices)}
    descriptions, pointers = framework.read(spec.names, arguments)
    # Most calls are like the operation's last, and comparing takes a third of the time of hashing.
    key, (last_key, prepared) = (options, list(pointers), descriptions), _last.get(operation, _NO_CALL)
    if key != last_key:
        prepared = _prepare(operation, tuple(pointers), tuple(descriptions), options, ())
        _last[operation] = key, prepared
    if prepared.written and (overwritten := prepared.overlaps.overwritten_inputs(pointers)):
        prepared = _prepare(operation, tuple(pointers), tuple(descriptions), options, overwritten)
    if prepared.indices:
        _check_index_values(framework, spec, prepared, pointers)
    return pointers, prepared


def _plan(operation: Plannable, arguments: Tensors) -> Plan:
    arguments, options = operation.spec.flattened(arguments), operation.spec.read_options(arguments)
    return _read(_framework_of(operation.spec.leader, arguments), operation, arguments, options)[-1].plan


def run_checked(operation: Plannable, tensors: Tensors, options: Any, expects_backward: bool = False) -> Tensors:
    """With options that have been read. Returns the results that were allocated."""
    return run_in(_framework_of(operation.spec.leader, tensors), operation, tensors, options, expects_backward)


def _run(operation: Plannable, arguments: Tensors) -> Any:
    spec = operation.spec
    arguments = spec.flattened(arguments) if spec.tuples else arguments
    options = spec.recall_options(arguments)
    results = run_in(_framework_of(spec.leader, arguments), operation, arguments, options)
    return spec.returned(results, arguments, options)


_hidden: dict[Any, Any] = {}


def untraced(function: Any) -> Any:
    """`torch.compile` would trace addresses and ctypes. While it watches, this breaks its graph instead."""
    if "torch._dynamo" not in sys.modules:
        return function
    compiler = sys.modules["torch"].compiler
    if not compiler.is_compiling() and shortcuts().compile_hook() is None:
        return function
    if function not in _hidden:
        _hidden[function] = compiler.disable(function)
    return _hidden[function]


def plan_call(operation: Plannable, arguments: Tensors) -> Plan:
    plan: Plan = untraced(_plan)(operation, arguments)
    return plan


def run_call(operation: Plannable, arguments: Tensors) -> Any:
    """`arguments` has the tensors, the options and the stream by name. Returns what the public function does."""
    return untraced(_run)(operation, arguments)


def run_for_own_use(operation: Plannable, arguments: Tensors) -> Tensors:
    """Its results stay as they were allocated, since a framework such as JAX would make them read-only."""
    framework = _framework_of(operation.spec.leader, arguments)
    framework.hands_over = False
    return run_in(framework, operation, arguments, operation.spec.read_options(arguments))


def is_captured(operation: Plannable, arguments: Tensors) -> bool:
    """Whether the call goes into a CUDA graph."""
    framework = _framework_of(operation.spec.leader, arguments)
    if framework.device < 0:
        return False
    with on_device(framework.device):
        return is_capturing(framework.stream)


def run_in(
    framework: Framework, operation: Plannable, tensors: Tensors, options: Any, expects_backward: bool = False
) -> Tensors:
    """Returns the results that were allocated."""
    pointers, prepared = _read(framework, operation, tensors, options)
    try:
        if prepared.program is None and prepared.plan.launches:
            prepared.program = _program_for(operation, prepared, options, expects_backward)
        return _execute(framework, prepared, tensors, pointers)
    except GpuMemoryError as error:
        raise framework.memory_error(str(error)) from error


def _program_for(operation: Plannable, prepared: _Prepared, options: Any, expects_backward: bool) -> Program:
    plan, device = prepared.plan, prepared.device
    if expects_backward and not all((kernel, device) in loaded for kernel in plan.kernels):
        load(plan.kernels + operation.backward_kernels(prepared.layouts, options, gpu_at(device)), device)
    return Program(plan.launches, device)


def _execute(framework: Framework, prepared: _Prepared, tensors: Tensors, pointers: Pointers) -> Tensors:
    """All memory is taken before anything is written."""
    plan, results = prepared.plan, {}
    for name, (shape, dtype) in plan.results.items():
        results[name], pointers[name] = framework.empty(shape, dtype)
    if plan.workspace_bytes:
        _workspace, pointers[WORKSPACE] = framework.workspace(plan.workspace_bytes)
    if prepared.written and (torch := sys.modules.get("torch")):
        # Autograd then notices if it had saved the old values.
        for name in prepared.written:
            if isinstance(tensor := tensors[name], torch.Tensor):
                torch.autograd.graph.increment_version(tensor)
    if prepared.program is not None:
        try:
            prepared.program.run(pointers, framework.stream)
        finally:
            if framework.borrows:
                keep_until_done(framework.owners, framework.device, framework.stream)
    elif framework.device == HOST:
        _run_on_cpu(plan, pointers)
    return framework.hand_over(results) if framework.hands_over else results


def _run_on_cpu(plan: Plan, pointers: Pointers) -> None:
    for call in plan.host_calls:
        arrays = {name: as_numpy(layout, pointers[at.buffer] + at) for name, (at, layout) in call.tensors.items()}
        with np.errstate(all="ignore"):  # as on the GPU, overflow and NaN show in the result
            call.function(*call.constants, arrays)
