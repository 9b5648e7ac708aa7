"""Moves NumPy arrays to the GPU and times calls there, with no framework."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from ssdnumba.numerics import Array
from ssdnumba.packages import cuda_module
from ssdnumba.runtime.device_array import DeviceArray
from ssdnumba.runtime.driver import api, checked, on_device
from ssdnumba.runtime.views import as_numpy, layout_of, view_any

DEVICE = 0
REPLAYS = 5


def to_gpu(array: Array) -> DeviceArray:
    copy = DeviceArray(array.shape, array.dtype, DEVICE, 0)
    with on_device(DEVICE):
        checked(api().cuMemcpyHtoD(copy.address, array.ctypes.data, array.nbytes))
    return copy


def to_numpy(tensor: Any) -> Array:
    description, address, _owner = view_any("result", tensor, 0)
    return as_numpy(layout_of("result", description), address).copy()


def cpu_microseconds(call: Callable[[int | None], object], iterations: int) -> float:
    began = time.perf_counter()
    for _ in range(iterations):
        call(None)
    return (time.perf_counter() - began) / iterations * 1e6


def gpu_microseconds(call: Callable[[int | None], object], iterations: int) -> float:
    """Of one call, which takes its stream. A graph replays the launches, so Python's time is left out."""
    core = cuda_module("cuda.core")
    device = core.Device(DEVICE)
    device.set_current()
    device.sync()
    stream = device.create_stream()
    builder = stream.create_graph_builder().begin_building()
    for _ in range(iterations):
        call(int(stream.handle))
    graph = builder.end_building().complete()
    times = []
    for _ in range(REPLAYS):
        began = stream.record(options=core.EventOptions(timing_enabled=True))
        graph.launch(stream)
        ended = stream.record(options=core.EventOptions(timing_enabled=True))
        ended.sync()
        times.append(float(ended - began) * 1e3 / iterations)
    return statistics.median(times)
