import functools
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from ssdnumba.errors import PlatformError
from ssdnumba.plan.operation import HOPPER
from ssdnumba.runtime.driver import gpu_at

# A capture fails if Python collects an earlier test's dead graph during it, so torch is told to collect first.
os.environ["TORCH_CUDAGRAPH_GC"] = "1"

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "stress", settings.get_profile("quick"), max_examples=680, derandomize=False, phases=[Phase.generate]
)
settings.register_profile("first-failure", settings.get_profile("quick"), phases=[Phase.generate])
settings.load_profile("quick")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU from other workers
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, the tests that need a GPU")


@functools.cache
def missing_hardware(needs_hopper):
    try:
        gpu = gpu_at(0)
    except PlatformError as error:
        return str(error)
    return f"{gpu.name} is not a Hopper GPU" if needs_hopper and gpu.capability != HOPPER else None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := missing_hardware(bool(item.get_closest_marker("hopper")))):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(reason)
    if item.get_closest_marker("compiler") and importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("the CUDA compiler wheels are not installed")
