"""Keeps memory alive until the GPU is done with it, where its allocator does not know our stream."""

import atexit
import functools
import queue
import threading
from typing import Any

from ssdnumba.runtime.driver import api, checked, is_capturing, on_device, relax_capture_rules

_in_use: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()  # it has no lock that Ctrl-C could leave held
# An ending Python kills a thread where it next takes the GIL. In a tensor's C++ destructor that aborts the process.
_releasing = threading.Lock()
atexit.register(_releasing.acquire, timeout=5)  # a fork may have copied it while it was held


def keep_until_done(owners: object, device: int, stream: int) -> None:
    """Until the work that is in the stream now has ended. What a graph reads is its owner's to keep."""
    cuda = api()
    with on_device(device):
        if is_capturing(stream):
            return
        flags = cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        done = checked(cuda.cuEventCreate(flags))
        checked(cuda.cuEventRecord(done, stream))
    _in_use.put((done, owners))
    _start_releasing()


@functools.cache
def _start_releasing() -> None:
    """A thread, because the last call's tensors must be freed without a next call."""
    threading.Thread(target=_release_for_ever, name="ssdnumba lifetimes", daemon=True).start()


def _release_for_ever() -> None:
    relax_capture_rules()
    while True:
        done, owners = _in_use.get()
        api().cuEventSynchronize(done)
        api().cuEventDestroy(done)
        with _releasing:
            del owners
