"""Finds the tensors of a call that share memory with one that it writes."""

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np

from ssdnumba.dtypes import INTEGERS
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import Layout, Layouts
from ssdnumba.numerics import Array
from ssdnumba.runtime.frameworks import Pointers
from ssdnumba.spec.op_spec import OpSpec

_SEARCH_STEPS: Any = 100_000
_SOMEWHERE = 1 << 60


def _unbacked(layout: Layout, address: int) -> Array:
    """An array for arithmetic on addresses. It must never be read."""
    size = layout.dtype.itemsize
    strides, data = tuple(stride * size for stride in layout.strides), (address, True)
    interface = {"version": 3, "shape": layout.shape, "typestr": f"V{size}", "strides": strides, "data": data}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@functools.lru_cache(1024)
def share_memory(first: Layout, second: Layout, distance: int) -> bool:
    """Slices of one projection, or of one page, lie between each other and share nothing."""
    try:
        return np.shares_memory(_unbacked(first, _SOMEWHERE), _unbacked(second, _SOMEWHERE + distance), _SEARCH_STEPS)
    except np.exceptions.TooHardError:
        return True


class Overlaps:
    def __init__(self, spec: OpSpec, layouts: Layouts) -> None:
        self._layouts, self._written = layouts, (written := [name for name in layouts if spec.args[name].written])
        self._pairs = []  # with the distances at which their bytes interleave, and whether they may coincide
        for (name, ours), (other, theirs) in itertools.product(
            [(name, layouts[name]) for name in written], layouts.items()
        ):
            if name != other and ours.device == theirs.device:
                (low, high), (first, last) = ours.byte_range, theirs.byte_range
                same_rows = (ours.shape[1:], ours.strides, ours.dtype) == (
                    theirs.shape[1:],
                    theirs.strides,
                    theirs.dtype,
                )
                self._pairs.append(
                    (
                        name,
                        other,
                        low - last,
                        high - first,
                        same_rows and getattr(spec.args[name], "may_be", "") == other,
                    )
                )

    def overwritten_inputs(self, pointers: Pointers) -> tuple[str, ...]:
        found: tuple[str, ...] = ()
        for name, other, nearest, farthest, may_coincide in self._pairs:
            distance = pointers[other] - pointers[name]
            if not nearest < distance < farthest or (may_coincide and distance == 0) or other in found:
                continue
            if share_memory(self._layouts[name], self._layouts[other], distance):
                if other in self._written or self._layouts[other].dtype in INTEGERS:
                    raise ArgumentError(f"{name} is written, and shares memory with {other}; separate memory is needed")
                found += (other,)
        return found
