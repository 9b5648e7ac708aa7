"""Collects a plan's steps, results and workspace."""

import math

from ssdnumba.dtypes import INT64, DType
from ssdnumba.layout import HOST, Layout, Layouts, dense_strides
from ssdnumba.plan.operand import Operand, Operands
from ssdnumba.plan.plan import Plan, Results, check_countable
from ssdnumba.problem import Problem
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.language import Address, Kernel
from ssdnumba.runtime.steps import WORKSPACE, Launch, Step, Upload
from ssdnumba.tiles.sizes import round_up

WORKSPACE_ALIGNMENT = 256


class Builder:
    def __init__(self, gpu: Gpu, layouts: Layouts, results: Results) -> None:
        self.gpu, self.results = gpu, results
        self.steps: list[Step] = []
        self.workspace_bytes = 0
        self.operands: Operands = {
            name: self._upload(name, layout) if layout.device == HOST else Operand.of(name, layout)
            for name, layout in layouts.items()
        }
        for name, (shape, dtype) in results.items():
            self.operands[name] = Operand(Address(name), shape, dense_strides(shape), dtype)

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        """A dense tensor in the workspace."""
        address = Address(WORKSPACE, self.workspace_bytes)
        self.workspace_bytes += round_up(max(1, math.prod(shape)) * dtype.itemsize, WORKSPACE_ALIGNMENT)
        return Operand(address, shape, dense_strides(shape), dtype)

    def launch(self, purpose: str, kernel: Kernel, blocks: int, arguments: tuple[object, ...]) -> None:
        check_countable(blocks, "blocks")
        if blocks:
            self.steps.append(Launch(purpose, kernel, blocks, arguments))

    def finish(self, backend: str, reason: str, problem: Problem | None = None) -> Plan:
        return Plan(backend, reason, tuple(self.steps), self.workspace_bytes, self.results, problem)

    def _upload(self, name: str, layout: Layout) -> Operand:
        """Offsets or indices from the host."""
        copy = self.scratch(layout.shape, INT64)
        if copy.size:
            self.steps.append(Upload(name, layout, copy.address))
        return copy
