import pytest

from tests.stress.loss_curves import DTYPES, largest_gap, losses, smoothed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_follows_that_of_plain_transformers(device, dtype):
    ours, plain = (losses(device, dtype, enabled) for enabled in (True, False))
    assert smoothed(ours)[-1] < 0.6 * smoothed(ours)[0]
    assert largest_gap(ours, plain) <= 0.02
