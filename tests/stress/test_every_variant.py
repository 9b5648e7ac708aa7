"""The checks of `tests.test_compile`, on every variant for every target."""

import pytest

from ssdnumba.kernels.hopper.config import KeyGradients, Sweep
from ssdnumba.kernels.variants import Combine
from ssdnumba.plan.backend import HOPPER
from tests.test_compile import EVERY_VARIANT, SHARED_KIB, check, short_name

BUILDS = [
    (kernel, capability)
    for kernel in EVERY_VARIANT
    for capability in ([HOPPER] if isinstance(kernel, Sweep | KeyGradients | Combine) else SHARED_KIB)
]


@pytest.mark.compiler
@pytest.mark.parametrize(("kernel", "capability"), BUILDS, ids=short_name)
def test_it_builds(kernel, capability, tmp_path):
    check(kernel, capability, tmp_path)
