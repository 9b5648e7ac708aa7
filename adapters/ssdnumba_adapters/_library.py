"""Registers an operation as an `ssdnumba::` operator of PyTorch, and says when a call may go without it.

They are defined through `Library`, whose dispatch costs a third of `custom_op`'s.
"""

import contextlib
import functools
import typing
from collections.abc import Iterator, Sequence
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, ArgumentTypeError, SSDError
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_call
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.runtime.torch_views import foreign_subclass, refuse_tangent, torch_dtypes
from ssdnumba.spec.args import Arg, Indices
from ssdnumba.spec.op_spec import OpSpec

library = torch.library.Library("ssdnumba", "DEF")
operators: Any = torch.ops.ssdnumba

Named = dict[str, Any]  # a call's tensors and options

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", int: "int", float: "float", int | None: "int?", str | None: "str?"}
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
    return type(found[0])(map(torch.stack, zip(*found, strict=True))), 0


def allocate(operation: Operation, named: Named) -> dict[str, Tensor]:
    """The results of a call, by its specification."""
    spec = operation.spec
    leader, options = named[spec.leader], spec.read_options(named)
    tensors = {name: named[name] for name in spec.names if named.get(name) is not None}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    sizes = spec.sizes_of(shapes, options)
    results: dict[str, Any] = spec.results_of(shapes, dtypes, sizes, options, (torch.float32, torch.float64))
    if operation.keeps:
        gpu = gpu_at(leader.device.index) if leader.is_cuda else None
        kept = operation.keeps(gpu, sizes, {name: torch_dtypes()[dtype] for name, dtype in dtypes.items()}, options)
        results |= {name: (shape, getattr(torch, dtype.name)) for name, (shape, dtype) in kept.items()}
    return {name: leader.new_empty(shape, dtype=dtype) for name, (shape, dtype) in results.items()}


class Operator:
    """Its schema follows from the operation's specification, and its arguments go by name.

    `returns` is "tuple", where an empty tensor stands for an absent result, "list", which leaves
    those out, or "nothing", for an operator that writes into given tensors.
    """

    def __init__(self, name: str, operation: Operation, returns: str = "tuple") -> None:
        spec, self.operation, self._returns = operation.spec, operation, returns
        hints, flags = typing.get_type_hints(spec.options), {out.flag for out in spec.outputs}
        self._options = [
            (n, hint not in _SCHEMA_TYPES) for n, hint in hints.items() if returns != "nothing" or n not in flags
        ]
        self._fixed = {flag: False for flag in flags if returns == "nothing"}
        self.tensors = _tensors_of(spec, writes=returns == "nothing")
        parameters = [
            _declare(spec.args[tensor], alias) for tensor, alias in zip(self.tensors, ascii_lowercase, strict=False)
        ]
        for option, is_pair in self._options:
            stem = option.removesuffix("_limit")
            parameters.append(
                f"float {stem}_min, float {stem}_max" if is_pair else f"{_SCHEMA_TYPES[hints[option]]} {option}"
            )
        self._trailing = [arg.name for arg in spec.inputs if arg.trailing and returns == "nothing"]
        parameters += [
            f"{_declare(spec.args[tensor], alias)}=None" for tensor, alias in zip(self._trailing, "zyx", strict=False)
        ]
        results = {"nothing": "()", "list": "Tensor[]", "tuple": f"({', '.join(['Tensor'] * len(spec.outputs))})"}[
            returns
        ]
        library.define(f"{name}({', '.join(parameters)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, self.run, "CompositeExplicitAutograd")
        self.dispatch = getattr(operators, name).default
        torch.library.register_fake(self.dispatch, self._fake, lib=library)
        if returns != "nothing":
            torch.library.register_vmap(self.dispatch, functools.partial(_each_in_turn, self.dispatch), lib=library)

    def with_derivative(self, backward: Any = None, setup_context: Any = None) -> "Operator":
        """The last step of registering. Forward mode is refused, since torch would call its derivative zero."""

        def without_tangents(kernel: Any, keys: Any, *arguments: Any) -> Any:
            for name, tensor in zip(self.tensors, arguments, strict=False):
                if tensor is not None:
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
        arguments, options = [named.get(name) for name in self.tensors], self.operation.spec.read_options(named)
        for name, is_pair in self._options:
            arguments += getattr(options, name) if is_pair else [getattr(options, name)]
        return arguments + [named.get(name) for name in self._trailing]

    def by_name(self, arguments: Sequence[Any]) -> Named:
        values = iter(arguments)
        named = dict(zip(self.tensors, values, strict=False))
        for name, is_pair in self._options:
            named[name] = (next(values), next(values)) if is_pair else next(values)
        return named | dict(zip(self._trailing, values, strict=False)) | self._fixed

    def run(self, *arguments: Any) -> Any:
        named = self.by_name(arguments)
        found = run_call(self.operation, named)
        return self._in_schema_form(found if isinstance(found, tuple) else (found,), named)

    def _fake(self, *arguments: Any) -> Any:
        named, spec = self.by_name(arguments), self.operation.spec
        device = named[spec.leader].device
        for name in (*self.tensors, *self._trailing):
            tensor = named.get(name)
            # One meta tensor sends a call here, which must not then return real memory that nothing wrote.
            if tensor is not None and tensor.device != device and not (name in spec.indices and tensor.is_cpu):
                raise ArgumentError(f"{name} is on the device {tensor.device}, but {spec.leader} is on {device}")
        results = allocate(self.operation, named)
        return self._in_schema_form([results.get(out.name) for out in spec.outputs], named)

    def _in_schema_form(self, results: Sequence[Tensor | None], named: Named) -> Any:
        if self._returns != "tuple":
            return None if self._returns == "nothing" else [result for result in results if result is not None]
        filled = [named[self.operation.spec.leader].new_empty(0) if result is None else result for result in results]
        return tuple(filled) if len(filled) > 1 else filled[0]


def _declare(arg: Arg, alias: str) -> str:
    is_optional = arg.optional and arg.name != "out"
    return f"Tensor{f'({alias}!)' if arg.written else ''}{'?' if is_optional else ''} {arg.name}"


def _tensors_of(spec: OpSpec, writes: bool) -> list[str]:
    """Only an operator that writes takes pools."""
    inputs = [arg for arg in spec.inputs if not arg.written and not arg.trailing]
    rows = [] if any(arg.written for arg in spec.inputs) else [arg for arg in inputs if type(arg) is Indices]
    written = [arg for arg in spec.args.values() if arg.written and not arg.trailing]
    return [arg.name for arg in (written + rows) * writes + [arg for arg in inputs if arg not in rows]]
