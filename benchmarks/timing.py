"""How time and memory are measured."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch

Call = Callable[[], object]

CALLS_PER_GRAPH = 8
REPLAYS = 15
CLEARED_PER_SECOND = 100e9  # bytes; an estimate


def _free_unused_memory() -> None:
    """A capture would. Replays right after that have run slower, probably while the driver clears the memory."""
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / CLEARED_PER_SECOND)


def device_microseconds(calls: Sequence[Call], replays: int = REPLAYS, calls_per_graph: int = CALLS_PER_GRAPH) -> float:
    """The median replay of a CUDA graph, per call. Each call has inputs of its own, so none finds them in L2."""
    rounds = [*calls] * max(1, calls_per_graph // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    _free_unused_memory()
    with torch.cuda.graph(graph, stream=stream):
        # Results stay alive for a round, or every call would write to the same memory.
        results: list[object] = [None] * len(calls)
        for index, call in enumerate(rounds):
            results[index % len(calls)] = None
            results[index % len(calls)] = call()
    graph.replay()  # also keeps the GPU busy while the timed replays are queued
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))) * 1e3 / len(rounds)


def wall_microseconds(call: Call, calls: int = 13) -> float:
    """Eager code may be bound by the host, so this is the median time between calls in a loop, after the first."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))) * 1e3


def busy_microseconds(call: Call) -> float:
    """The time in which any of an eager call's kernels or copies runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [e for e in profile.profiler.kineto_results.events() if e.device_type() == torch.profiler.DeviceType.CUDA]
    busy = covered_until = 0
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in events):
        busy += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return busy / 1e3


def host_microseconds(call: Call, calls: int = 100, repeats: int = 7) -> float:
    """The median time that Python spends on an eager call, with room in the GPU's queue."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - began) / calls * 1e6)
    return statistics.median(times)


@functools.cache
def copy_rate() -> float:
    """Bytes read and written per microsecond by an elementwise kernel, which is faster than `copy_`."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_microseconds([lambda: torch.neg(source, out=target)], replays=5)


def floor_microseconds(tensors: Iterable[torch.Tensor]) -> float:
    return sum(tensor.nbytes for tensor in tensors) / copy_rate()


def peak_mebibytes(call: Call) -> float:
    """Beyond what was allocated before."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
