"""Collects a plan's launches and workspace."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ssdnumba.dsl.language import Address, Kernel
from ssdnumba.dsl.tiles.sizes import round_up
from ssdnumba.dtypes import INT64, DType
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import HOST, Layout, dense_strides
from ssdnumba.plan.operand import Operand, Operands
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.launches import WORKSPACE, AnyLaunch, HostCall, Launch, Upload

WORKSPACE_ALIGNMENT = 256
INDEX_LIMIT = 2**31 - 2**12  # kernels count in 32 bits, and look a few chunks ahead


def check_countable(count: int, what: str) -> None:
    if count > INDEX_LIMIT:
        raise ArgumentError(f"this call has {count:,} {what}; the GPU kernels can index at most {INDEX_LIMIT:,}")


class Builder:
    def __init__(self, gpu: Gpu | None, results: Collection[str] = ()) -> None:
        self._gpu, self.on_cpu, self.results = gpu, gpu is None, results
        self.launches: list[AnyLaunch] = []
        self.alternatives: list[Kernel] = []
        self.host_calls: list[HostCall] = []
        self.workspace_bytes = self._bytes_in_use = 0

    @property
    def gpu(self) -> Gpu:
        assert self._gpu is not None
        return self._gpu

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        """A dense tensor in the workspace."""
        address = Address(WORKSPACE, self._bytes_in_use)
        self._bytes_in_use += round_up(max(1, math.prod(shape)) * dtype.itemsize, WORKSPACE_ALIGNMENT)
        self.workspace_bytes = max(self.workspace_bytes, self._bytes_in_use)
        return Operand(address, shape, dense_strides(shape), dtype)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch from inside it is dead afterwards, and later launches reuse its memory."""
        before = self._bytes_in_use
        yield
        self._bytes_in_use = before

    def launch(
        self, purpose: str, kernel: Kernel, blocks: int, arguments: tuple[object, ...], threads: int = 0
    ) -> None:
        check_countable(blocks, "blocks")
        if blocks:
            self.launches.append(Launch(purpose, kernel, blocks, arguments, threads))

    def call_on_host(self, function: Callable[..., None], operands: Operands, *constants: Any) -> None:
        """`function(*constants, arrays)`, with the operands as NumPy arrays by name."""
        tensors = {name: (operand.address, operand.layout_on(HOST)) for name, operand in operands.items()}
        self.host_calls.append(HostCall(function, constants, tensors))

    def operand(self, name: str, layout: Layout) -> Operand:
        """The caller's tensor. Offsets and indices on the host are uploaded for a GPU."""
        if self.on_cpu or layout.device != HOST:
            return Operand.of(name, layout)
        copy = self.scratch(layout.shape, INT64)
        if copy.size:
            self.launches.append(Upload(name, layout, copy.address))
        return copy
