"""Keeps memory alive until the GPU is done with it, where its allocator does not know our stream."""

import atexit
import functools
import queue
import threading
from typing import Any

from ssdnumba.runtime.driver import api, checked, is_capturing, on_device, relax_capture_rules

# It has no lock that Ctrl-C could leave held. None ends the thread.
_in_use: queue.SimpleQueue[tuple[Any, object] | None] = queue.SimpleQueue()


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
    thread = threading.Thread(target=_release_until_exit, name="ssdnumba lifetimes", daemon=True)
    thread.start()
    atexit.register(_end, thread)


def _end(thread: threading.Thread) -> None:
    """Python would kill it wherever it next takes the GIL. In a tensor's C++ destructor, that aborts the process."""
    _in_use.put(None)
    thread.join()


def _release_until_exit() -> None:
    relax_capture_rules()
    for done, owners in iter(_in_use.get, None):
        api().cuEventSynchronize(done)
        api().cuEventDestroy(done)
        del owners
