"""An operation is a specification and a planner. Planners compose through `Operation.plan_into`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ssdnumba.dsl.language import Address, Kernel
from ssdnumba.dtypes import DType
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import HOST, Layout, Layouts, dense_strides
from ssdnumba.plan.builder import INDEX_LIMIT, Builder, check_countable
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operand, Operands
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.plan import Plan
from ssdnumba.spec.op_spec import OpSpec, Results, Sizes

HOPPER = (9, 0)


class Call(NamedTuple):
    """What a planner gets: checked tensors, results included."""

    operands: Operands
    sizes: Sizes
    options: Any


class Verdict(NamedTuple):
    """What a planner says of its plan."""

    backend: str
    reason: str
    problem: Any = None


def can_start_early(builder: Builder) -> bool:
    return builder.gpu.capability >= HOPPER


def on_any_gpu(builder: Builder, call: Call) -> Verdict:
    """For an operation whose kernels need nothing of Hopper's."""
    if builder.on_cpu:
        return Verdict("cpu", "the tensors are on the CPU")
    named = getattr(call.options, "backend", None)
    return Verdict(named or "portable", "its kernels are the same on every GPU")


@dataclass(eq=False)
class Operation:
    spec: OpSpec
    planner: Callable[..., Verdict]  # takes a `Builder` and a `Call`
    backward: "Operation | None" = None  # it takes the same inputs, and the outputs' gradients
    saving: "Operation | None" = None  # the same, but it keeps what its backward would recompute
    keeps: Callable[[Gpu | None, Sizes, Mapping[str, DType], Any], Results] | None = None  # the sizes of that

    def plan(self, layouts: Layouts, options: Any, gpu: Gpu | None, overwritten: tuple[str, ...] = ()) -> Plan:
        """`overwritten` are the inputs that share memory with a written tensor."""
        self.spec.check_tensors(layouts)
        self._check_backend(getattr(options, "backend", None), layouts[self.spec.leader].device, gpu)
        sizes, results = self._sizes_and_results(layouts, options, gpu)
        builder = Builder(gpu, results)
        operands = {name: builder.operand(name, layout) for name, layout in layouts.items()}
        operands |= {
            name: Operand(Address(name), shape, dense_strides(shape), dtype) for name, (shape, dtype) in results.items()
        }
        for name, operand in operands.items() if gpu else ():
            if operand.shape and max(operand.shape) > INDEX_LIMIT:
                check_countable(max(operand.shape), f"elements along one axis of {name}")
        for name in overwritten:  # blocks may still read what others would overwrite
            given, operands[name] = operands[name], builder.scratch(layouts[name].shape, layouts[name].dtype)
            copy(builder, f"copy of {name}, which the call overwrites", given, operands[name])
        backend, reason, problem = self.planner(builder, Call(operands, sizes, options))
        return Plan(
            backend,
            reason,
            tuple(builder.launches),
            builder.workspace_bytes,
            results,
            problem,
            tuple(builder.host_calls),
            tuple(builder.alternatives),
        )

    def plan_into(
        self, builder: Builder, options: Mapping[str, Any], *more: Any, **operands: Operand | None
    ) -> Verdict:
        """As a part of another plan, which gives the outputs that it wants. This one's workspace is then free again.

        It takes the options that it knows, by name. `more` goes to its planner.
        """
        given, ours = (
            {name: operand for name, operand in operands.items() if operand is not None},
            self.spec.read_options(options),
        )
        sizes = self.spec.sizes_of({name: operand.shape for name, operand in given.items()}, ours)
        with builder.scope():
            return self.planner(builder, Call(given, sizes, ours), *more)

    def backward_kernels(self, layouts: Layouts, options: Any, gpu: Gpu) -> list[Kernel]:
        """Those that a dense gradient of the first output would need, so that they can be built with the forward's."""
        assert self.backward is not None
        backward, device, results = (
            self.backward,
            layouts[self.spec.leader].device,
            self._sizes_and_results(layouts, options, gpu)[1],
        )
        given = layouts | {
            name: Layout(shape, dense_strides(shape), dtype, device, 0, True)
            for name, (shape, dtype) in (results | {"dy": results["out"]}).items()
        }
        taken = {name: given[name] for name in backward.spec.names if name in given}
        dtypes = {name: layout.dtype for name, layout in layouts.items()}
        return backward.plan(taken, self.backward_options(options, dtypes), gpu).kernels

    def backward_options(self, options: Any, dtypes: Mapping[str, Any]) -> Any:
        """A backward that does not take an input learns its dtype from the option `<input>_dtype`."""
        assert self.backward is not None
        told = {f"{name}_dtype": dtype for name, dtype in dtypes.items()}
        return self.backward.spec.read_options(options._asdict() | told)

    def _sizes_and_results(self, layouts: Layouts, options: Any, gpu: Gpu | None) -> tuple[Sizes, Results]:
        shapes, dtypes = (
            {name: each.shape for name, each in layouts.items()},
            {name: each.dtype for name, each in layouts.items()},
        )
        sizes = self.spec.sizes_of(shapes, options)
        results = self.spec.results_of(shapes, dtypes, sizes, options)
        return sizes, results | self.keeps(gpu, sizes, dtypes, options) if self.keeps else results

    def _check_backend(self, named: str | None, device: int, gpu: Gpu | None) -> None:
        leader = self.spec.leader
        if named not in (None, "cpu") and device == HOST:
            raise ArgumentError(f"backend is {named!r}, but {leader} is on the CPU; tensors on a GPU are needed")
        if named == "cpu" and gpu is not None:
            raise ArgumentError(f"backend is 'cpu', but {leader} is on a GPU; tensors on the CPU are needed")
        if named == "hopper" and gpu is not None and gpu.capability != HOPPER:
            major, minor = gpu.capability
            raise ArgumentError(
                f"backend is 'hopper', but the GPU has compute capability {major}.{minor}; use 'portable', or None"
            )
