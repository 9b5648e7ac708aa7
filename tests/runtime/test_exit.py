"""Python does not end in the middle of a tensor's destructor, and does not wait for the GPU."""

import subprocess
import sys

SCRIPT = """
import threading, time
from unittest import mock

from ssdnumba.runtime import lifetimes

driver = dict.fromkeys(["api", "checked", "on_device", "relax_capture_rules"], mock.MagicMock())
mock.patch.multiple(lifetimes, **driver, is_capturing=lambda _: False).start()
began, gpu_is_done = threading.Event(), threading.Semaphore(0)
driver["api"]().cuEventSynchronize = lambda _: gpu_is_done.acquire()


class Tensor:
    def __del__(self):
        began.set()
        time.sleep(0.3)
        print("released")


lifetimes.keep_until_done(Tensor(), 0, 0)
lifetimes.keep_until_done("a tensor whose kernel never ends", 0, 0)
gpu_is_done.release()
began.wait()
"""


def test_a_release_that_has_begun_ends_before_python_does():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True, timeout=120)
    assert result.stdout == "released\n"
