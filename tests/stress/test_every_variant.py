"""The checks of `tests.test_machine_code`, on every variant for every target."""

import pytest

from tests.test_machine_code import SHARED_KIB, check, every_variant, short_name

BUILDS = [(kernel, capability) for capability in SHARED_KIB for kernel in every_variant(capability)]


@pytest.mark.compiler
@pytest.mark.parametrize(("kernel", "capability"), BUILDS, ids=short_name)
def test_it_builds(kernel, capability, tmp_path):
    check(kernel, capability, tmp_path)
