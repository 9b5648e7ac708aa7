"""Copies offsets and indices to the GPU through pinned buffers, so that the caller may reuse its own at once."""

import ctypes
from collections import defaultdict, deque
from contextlib import suppress

import numpy as np

from ssdnumba.dtypes import INT64
from ssdnumba.numerics import Array
from ssdnumba.runtime.driver import api, checked, context_id, relax_capture_rules

FEWEST_VALUES = 512


class _Pinned:
    def __init__(self, count: int) -> None:
        self.address = int(checked(api().cuMemHostAlloc(count * INT64.itemsize, 0)))
        self.values = np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(self.address))
        self.was_read = checked(api().cuEventCreate(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))


# By context and size, the longest unused first. None is freed, which would wait for the GPU.
_buffers: defaultdict[tuple[int, int], deque[_Pinned]] = defaultdict(deque)


def _take(buffers: deque[_Pinned], count: int) -> _Pinned:
    with suppress(IndexError):
        oldest = buffers.popleft()
        if not api().cuEventQuery(oldest.was_read)[0]:
            return oldest
        buffers.appendleft(oldest)
    return _Pinned(count)


def upload(values: Array, target: int, stream: int) -> None:
    """As int64."""
    cuda, count = api(), max(FEWEST_VALUES, 1 << values.size.bit_length())
    buffers, rules = _buffers[context_id(), count], relax_capture_rules()
    try:
        pinned = _take(buffers, count)
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(rules)
    pinned.values[: values.size] = values.ravel()
    checked(cuda.cuMemcpyHtoDAsync(target, pinned.address, values.size * INT64.itemsize, stream))
    checked(cuda.cuEventRecord(pinned.was_read, stream))
    buffers.append(pinned)
