"""What a public function does before its operator: checks, streams, autocast, pools, and the choice of operator."""

import contextlib
import inspect
import typing
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ssdnumba.dsl.language import Function
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.plan.catalogue import OPERATIONS
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_call
from ssdnumba.runtime.frameworks import stream_handle
from ssdnumba.runtime.torch_framework import torch_stream
from ssdnumba_adapters._binding import with_signature
from ssdnumba_adapters.torch.autograd import Differentiable
from ssdnumba_adapters.torch.operators import Named, Operator, allocate, is_unwatched


def _own_indices(name: str, indices: Any) -> Tensor | None:
    """What is on the host is copied, since a data loader may refill it before the backward."""
    if indices is None or isinstance(indices, Tensor):
        return indices.clone() if indices is not None and indices.is_cpu else indices
    try:
        copy = torch.as_tensor(indices, device="cpu").clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} is ragged, or holds something other than integers ({error})") from error
    return copy if copy.numel() else copy.long()


def _on(stream: Any, x: Tensor, tensors: Iterable[Any]) -> Any:
    if stream is None or not x.is_cuda:
        return contextlib.nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        stream = torch_stream(stream_handle(stream), x.device)
    stream.wait_stream(torch.cuda.current_stream(x.device))
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.is_cuda:
            tensor.record_stream(stream)  # or its memory may be reused while we read it
    return torch.cuda.stream(stream)


def _need_gradient(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


def _rows_of(pool: Tensor, pool_name: str, rows: Tensor, name: str) -> Tensor:
    """As a differentiable copy, with zeros for a negative index."""
    if rows.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} has dtype {rows.dtype}; int32 or int64 is needed")
    if rows.is_cpu and not torch.compiler.is_compiling():
        if bool((rows >= len(pool)).any()):
            raise ArgumentError(f"{name} holds {int(rows.max())}, but {pool_name} has only {len(pool)} rows")
        rows = rows.pin_memory() if pool.is_cuda else rows
    rows = rows.to(pool.device, non_blocking=rows.is_cpu)
    pool_or_zeros = pool if len(pool) else pool.sum(0, keepdim=True)
    is_real = (rows >= 0) & (rows < len(pool))
    return torch.where(is_real.view(-1, *[1] * (pool.ndim - 1)), pool_or_zeros[torch.where(is_real, rows, 0)], 0)


class Entry:
    """It takes a call's arguments by name.

    `writing` names the operator for calls that write into given tensors, and `saving_flag` the keyword that asks for
    the operation's other way of saving.
    """

    def __init__(self, operation: Operation, writing: str | None, saving_flag: str = "") -> None:
        self._saving_flag = saving_flag
        self.operation, self.spec = operation, operation.spec
        self.differentiable = Differentiable(operation) if operation.backward else None
        self.saving = Differentiable(operation.saving) if operation.saving else None
        self.writing = Operator(writing, operation).with_derivative() if writing else None
        args = self.spec.args.values()
        self._floats = [arg.name for arg in args if arg.name not in self.spec.indices]
        self._rounded = [arg.name for arg in args if arg.autocast]
        self._written = list(dict.fromkeys(name for arg in args if arg.written for name in (arg.name, *arg.rows)))
        self._written += [arg.name for arg in args if arg.name.startswith("checkpoint_")]
        self._prepared = [*self._written, *self.spec.indices, "stream"]  # most calls in training have none of these
        self._in_place = [arg.name for arg in self.spec.inputs if arg.written]
        self._read_pools = [arg for arg in args if arg.rows and not arg.written]

    def __call__(self, named: Named) -> Any:
        named = self.spec.flattened(named) if self.spec.tuples else named
        x = named[self.spec.leader]
        if self.differentiable is None and type(x) is Tensor and is_unwatched([named[name] for name in self._in_place]):
            try:
                return run_call(self.operation, named)
            except ArgumentError:  # the core refuses gradients too, but its advice is to use this adapter
                self._refuse_gradients(named)
                raise
        if named.get("mask") is not None and _need_gradient([named["mask"]]):
            raise ArgumentError("mask requires a gradient, but gets none; pass mask.detach()")
        tensors = [named.get(name) for name in self._floats]
        if x is not None and is_unwatched(tensors):
            if not _need_gradient(tensors):
                return run_call(self.operation, self._autocast(named))
            if self.differentiable and not [name for name in self._prepared if named.get(name) is not None]:
                saving = self.saving if named.get(self._saving_flag) else None
                return (saving or self.differentiable).unwatched(self._autocast(named))
        for name, tensor in zip(self._floats, tensors, strict=True):
            if not isinstance(tensor, Tensor) and (tensor is not None or not self.spec.args[name].optional):
                raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}; a torch tensor is needed")
        named = named | {name: _own_indices(name, named.get(name)) for name in self.spec.indices}
        with _on(named["stream"], x, named.values()):
            named = self._autocast(named)
            if self.differentiable is not None and all(named.get(name) is None for name in self._written):
                saving = self.saving if named.get(self._saving_flag) and _need_gradient(tensors) else None
                return (saving or self.differentiable)(self._with_rows_read(named))
            self._refuse_gradients(named)
            named = named | allocate(self.operation, named)
            assert self.writing is not None
            self.writing(named)
            return self.spec.returned({}, named, self.spec.read_options(named))

    def _refuse_gradients(self, named: Named) -> None:
        if _need_gradient([named.get(name) for name in self._floats]):
            what = (
                f"a call with {' or '.join(name for name in self._written if named[name] is not None)}"
                if self.differentiable
                else self.spec.name
            )
            raise ArgumentError(
                f"an input requires a gradient, but {what} is not differentiable; call it under torch.no_grad()"
            )

    def _autocast(self, named: Named) -> Named:
        device = named[self.spec.leader].device.type if self._rounded else "meta"
        if device == "meta" or not torch.is_autocast_enabled(device):
            return named
        names = [name for name in self._rounded if named[name] is not None and named[name].dtype != torch.float64]
        return named | {name: named[name].to(torch.get_autocast_dtype(device)) for name in names}

    def _with_rows_read(self, named: Named) -> Named:
        pools = [pool for pool in self._read_pools if named.get(pool.rows[0]) is not None]
        if pools:
            shapes = {name: tuple(named[name].shape) for name in self.spec.names if named.get(name) is not None}
            self.spec.sizes_of(shapes, self.spec.read_options(named))  # so that an error names the indices
        given = [(pool.name, pool.rows[0]) for pool in pools if named[pool.name] is not None]
        return named | {name: _rows_of(named[name], name, named[rows], rows) for name, rows in given}


_SAVING_FLAGS = {
    "save_states": "the forward keeps the states that the backward would recompute",
    "save_rounded": "the backward works from a copy of the total in y's dtype, so the total itself is not kept",
}


def for_torch(function: Function, saving_flag: str = "") -> Function:
    """A core function. It is differentiable if it has a backward, unless it writes into the caller's tensors."""
    operation = OPERATIONS[function]
    writing = f"{operation.spec.name}_into" if "out" in inspect.signature(function).parameters else None
    entry = Entry(operation, writing if operation.backward else operation.spec.name, saving_flag)
    flags = {saving_flag: False} if saving_flag else {}
    adapted = with_signature(function, entry.__call__, "ssdnumba_adapters.torch", flags=flags)
    if saving_flag and adapted.__doc__:  # `python -OO` drops docstrings
        adapted.__doc__ += f"\n    With `{saving_flag}=True` {_SAVING_FLAGS[saving_flag]}.\n    "
    return typing.cast(Function, adapted)
