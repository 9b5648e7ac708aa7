"""No thread of ours outlives the interpreter."""

import subprocess
import sys

SCRIPT = """
import atexit, threading, time, weakref
from unittest import mock

atexit.register(lambda: print(threading.active_count(), "thread, and the tensor is", alive()))  # it runs last

from ssdnumba.runtime import lifetimes

driver = dict.fromkeys(["api", "checked", "on_device", "relax_capture_rules"], mock.MagicMock())
driver["api"]().cuEventSynchronize = lambda _: time.sleep(0.3)
mock.patch.multiple(lifetimes, **driver, is_capturing=lambda _: False).start()
alive = weakref.ref(tensor := {"in use"})
lifetimes.keep_until_done(tensor, 0, 0)
del tensor
"""


def test_a_tensor_that_the_gpu_still_reads_is_released_before_python_ends():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout == "1 thread, and the tensor is None\n"
