"""`MixerPool`, whose prefill, step and accept are operators."""

from typing import Any

import torch

import ssdnumba
from ssdnumba.ops.pool.plan import ACCEPT, PREFILL, STEP
from ssdnumba.plan.operation import Operation
from ssdnumba_adapters.torch.eager import Entry

_ENTRIES = {operation.spec.name: Entry(operation, operation.spec.name) for operation in (PREFILL, STEP, ACCEPT)}


class MixerPool(ssdnumba.MixerPool):
    """`ssdnumba.MixerPool`, on a layer's parameters. `torch.compile` traces `prefill`, `step` and `accept` whole."""

    def _allocate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        with torch.no_grad():
            return super()._allocate(arguments)

    def _run(self, operation: Operation, arguments: dict[str, Any]) -> Any:
        if entry := _ENTRIES.get(operation.spec.name):
            return entry(arguments)
        with torch.no_grad():
            return super()._run(operation, arguments)

    def _is_captured(self, step: dict[str, Any]) -> bool:
        if torch.compiler.is_compiling():  # its own graphs replay behind Python's calls
            return False
        return super()._is_captured(step)

    def _on_host(self, indices: Any) -> list[int] | None:
        return None if torch.compiler.is_compiling() else super()._on_host(indices)
