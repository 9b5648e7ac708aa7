"""The reference against results that follow from the formulas by hand."""

import numpy as np

from ssdnumba import reference


def test_two_tokens_by_hand():
    x, dt = np.array([2.0, 3.0]).reshape(1, 2, 1, 1), np.array([0.5, 2.0]).reshape(1, 2, 1)
    B, C = (
        np.array([[1.0, 2.0], [0.0, 1.0]]).reshape(1, 2, 1, 2),
        np.array([[1.0, 1.0], [4.0, 1.0]]).reshape(1, 2, 1, 2),
    )
    y, state = reference.ssd(x, dt, [-np.log(4)], B, C, D=[10.0], initial_state=np.array([[[[2.0, 0.0]]]]))
    # S_1 = [2, 0] / 2 + [1, 2] = [2, 2], and S_2 = [2, 2] / 16 + [0, 6].
    np.testing.assert_allclose(state.ravel(), [0.125, 6.125])
    np.testing.assert_allclose(y.ravel(), [4 + 20, 6.625 + 30])


def test_bias_softplus_clip_and_gate_in_that_order():
    ones = np.ones((3, 1, 1, 1))
    dt = np.array([-30.0, -1.0, 30.0]).reshape(3, 1, 1)
    y, _ = reference.ssd(ones, dt, [0], ones, ones, z=2 * ones, dt_bias=[1], dt_softplus=True, dt_limit=(0.25, 4))
    np.testing.assert_allclose(y.ravel(), np.array([0.25, np.log(2), 4]) * 2 / (1 + np.exp(-2)))


def test_heads_use_their_own_group_and_packed_sequences_restart():
    B = np.broadcast_to(np.array([1.0, 10.0]).reshape(2, 1), (1, 4, 2, 1))
    y, states = reference.ssd(np.ones((1, 4, 4, 1)), np.ones((1, 4, 4)), np.zeros(4), B, B**0, cu_seqlens=[0, 2, 3])
    np.testing.assert_array_equal(y[0, :, :, 0], np.outer([1, 2, 1, 0], [1, 1, 10, 10]))
    np.testing.assert_array_equal(states[:, :, 0, 0], np.outer([2, 1], [1, 1, 10, 10]))
