import importlib.util

import pytest

from tests.stress.loss_curves import RUNS, largest_gap, losses, smoothed


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), RUNS, ids=str)
def test_training_follows_that_without_enable(family, dtype):
    if family == "Mamba3" and importlib.util.find_spec("mamba_ssm") is None:
        pytest.skip("mamba-ssm is not installed")
    ours, plain = (losses(family, dtype, enabled) for enabled in (True, False))
    assert smoothed(ours)[-1] < 0.6 * smoothed(ours)[0]
    assert largest_gap(ours, plain) <= 0.02
