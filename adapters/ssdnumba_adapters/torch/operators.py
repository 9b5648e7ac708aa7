"""Registers an operation as an `ssdnumba::` operator of PyTorch, and says when a call may go without it.

They are defined through `Library`, whose dispatch costs a third of `custom_op`'s.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, ArgumentTypeError, SSDError
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_checked, untraced
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.runtime.torch_views import foreign_subclass, refuse_tangent, torch_dtypes
from ssdnumba.spec.options import FLOAT_NAMES
from ssdnumba_adapters._versions import require_supported
from ssdnumba_adapters.torch.schemas import SCHEMAS

require_supported(torch)
library = torch.library.Library("ssdnumba", "DEF")
operators: Any = torch.ops.ssdnumba

Named = dict[str, Any]  # a call's tensors and options

_SCHEMAS = {schema.partition("(")[0]: schema for schema in SCHEMAS}
_FLOATS = {name: getattr(torch, name) for name in FLOAT_NAMES}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
# Skipping the dispatcher halves a call's host time, but only private functions say when that is safe.
# Without them every call is taken to be watched.
_count_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether these are plain tensors, and nothing traces or transforms operators."""
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or _count_modes()
        or in_transform()
        or torch.jit.is_tracing()
        or torch.overrides.has_torch_function(tensors)
    )


@contextlib.contextmanager
def naming_subclasses(named: Named) -> Iterator[None]:
    """A subclass such as DTensor gets its chance to run the operator. Its own error would name no argument."""
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        for name, tensor in named.items():
            if (
                isinstance(tensor, Tensor)
                and type(tensor) not in _PLAIN_TYPES
                and not isinstance(error, SSDError | torch.OutOfMemoryError)
            ):
                raise ArgumentTypeError(foreign_subclass(name, tensor)) from error
        raise


def _each_in_turn(operator: Any, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
    """The rule for `vmap`."""
    pairs = list(zip(arguments, axes, strict=True))
    found = [operator(*(a if axis is None else a.select(axis, i) for a, axis in pairs)) for i in range(info.batch_size)]
    if isinstance(found[0], Tensor):
        return torch.stack(found), 0
    return tuple(map(torch.stack, zip(*found, strict=True))), 0


def allocate(operation: Operation, named: Named) -> dict[str, Tensor]:
    """The results of a call, by its specification."""
    spec = operation.spec
    leader, options = named[spec.leader], spec.read_options(named)
    tensors = {name: named[name] for name in spec.names if named.get(name) is not None}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    sizes = spec.sizes_of(shapes, options)
    results: dict[str, Any] = spec.results_of(shapes, dtypes, sizes, options, _FLOATS)
    if operation.keeps:
        gpu = gpu_at(leader.device.index) if leader.is_cuda else None
        kept = operation.keeps(gpu, sizes, {name: torch_dtypes()[dtype] for name, dtype in dtypes.items()}, options)
        results |= {name: (shape, getattr(torch, dtype.name)) for name, (shape, dtype) in kept.items()}
    return {name: leader.new_empty(shape, dtype=dtype) for name, (shape, dtype) in results.items()}


class Operator:
    """Runs an operation under one of `SCHEMAS`. One that returns nothing writes into given tensors."""

    def __init__(self, name: str, operation: Operation) -> None:
        declared, _, results = _SCHEMAS[name].partition(" -> ")
        self.operation, self._returns = operation, results != "()"
        self.parameters: list[str] = re.findall(r" (\w+)(?:=\w+)?(?:,|\)$)", declared)
        self.tensors = [parameter for parameter in self.parameters if parameter in operation.spec.args]
        # The kernels take any strides. Untold, inductor would copy each tensor whose rows it has padded.
        library.define(_SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
        library.impl(name, self.run, "CompositeExplicitAutograd")
        self.dispatch = getattr(operators, name).default
        torch.library.register_fake(self.dispatch, self._fake, lib=library)
        if self._returns:
            torch.library.register_vmap(self.dispatch, functools.partial(_each_in_turn, self.dispatch), lib=library)

    def with_derivative(self, backward: Any = None, setup_context: Any = None) -> "Operator":
        """The last step of registering. Forward mode is refused, since torch would call its derivative zero."""

        def without_tangents(kernel: Any, keys: Any, *arguments: Any) -> Any:
            for name, tensor in zip(self.parameters, arguments, strict=False):
                if isinstance(tensor, Tensor):
                    refuse_tangent(name, tensor)
            return kernel.call_boxed(keys, *arguments)

        if backward is not None:
            torch.library.register_autograd(self.dispatch, backward, setup_context=setup_context, lib=library)
        for key in ("AutogradCPU", "AutogradCUDA"):
            kernel = torch.library.get_kernel(self.dispatch, key)
            library.impl(self.dispatch, functools.partial(without_tangents, kernel), key, with_keyset=True)
        return self

    def __call__(self, named: Named) -> Any:
        with naming_subclasses(named):
            return self.dispatch(*self.in_order(named))

    def in_order(self, named: Named) -> list[Any]:
        """The arguments of the schema."""
        options = self.operation.spec.read_options(named)
        values = named | {name: getattr(options, name) for name in self.operation.spec.options._fields}
        if "dt_min" in self.parameters:
            values["dt_min"], values["dt_max"] = options.dt_limit
        return [values.get(name) for name in self.parameters]

    def by_name(self, arguments: Sequence[Any]) -> Named:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        named: Named = {"return_final_state": False} | dict(zip(self.parameters, arguments, strict=False))
        if "dt_min" in named:
            named["dt_limit"] = named["dt_min"], named["dt_max"]
        if (resets := named.pop("resets", None)) is not None:
            named["seq_idx"] = resets.ne(0).cumsum(1)
        return named

    def run(self, *arguments: Any) -> Any:
        named = self.by_name(arguments)
        spec = self.operation.spec
        results = untraced(run_checked)(self.operation, named, spec.recall_options(named))
        return self._in_schema_form([results.get(out.name) for out in spec.outputs], named)

    def _fake(self, *arguments: Any) -> Any:
        named, spec = self.by_name(arguments), self.operation.spec
        device = named[spec.leader].device
        for name in self.tensors:
            tensor = named.get(name)
            # One meta tensor sends a call here, which must not then return real memory that nothing wrote.
            if tensor is not None and tensor.device != device and not (name in spec.indices and tensor.is_cpu):
                raise ArgumentError(f"{name} is on the device {tensor.device}, but {spec.leader} is on {device}")
        results = allocate(self.operation, named)
        return self._in_schema_form([results.get(out.name) for out in spec.outputs], named)

    def _in_schema_form(self, results: Sequence[Tensor | None], named: Named) -> Any:
        if not self._returns:
            return None
        filled = [named[self.operation.spec.leader].new_empty(0) if result is None else result for result in results]
        return tuple(filled) if len(filled) > 1 else filled[0]
