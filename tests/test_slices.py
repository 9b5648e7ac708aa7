"""The private operations behind context parallelism."""

from functools import partial

import numpy as np
import pytest

from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.kernels.arguments import DELIVER
from ssdnumba.ops.call import run_call
from ssdnumba.ops.slices import TOTAL_DECAY, join
from ssdnumba.ops.states import STATE_GRADIENT, STATES
from ssdnumba.problem import Options
from tests.gradients import expected_gradients, with_output_gradients
from tests.hard_inputs import sample
from tests.harness import assert_matches_reference, forced_schedule, run

on_both_devices = pytest.mark.parametrize("backend", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
SOFTPLUS = Options(softplus=True)


def result(operation, name):
    return lambda **tensors: run_call(operation, tensors, SOFTPLUS, None)[name]


@on_both_devices
@pytest.mark.parametrize(("seqlen", "nheads"), [(0, 3), (1, 1), (700, 35)])
def test_the_total_decay(backend, seqlen, nheads):
    inputs = sample(seqlen, batch=2, nheads=nheads, headdim=8, dstate=8)
    unwritten = {"log": np.full((2, nheads), np.nan, FLOAT32)}
    got = run(result(TOTAL_DECAY, "log"), backend, inputs | unwritten)
    want = np.logaddexp(0, inputs["dt"].astype(float) + inputs["dt_bias"]).sum(1) * inputs["A"]
    np.testing.assert_allclose(got, want, rtol=2e-6)


@on_both_devices
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("slices", [0, 1, 9])
def test_joined_slices(backend, slices, reverse):
    random = np.random.default_rng(0)
    added, start = random.standard_normal((slices, 3, 1100), np.float32), random.standard_normal((3, 1100), np.float32)
    logs, order = -random.random((slices, 3), np.float32), slice(None, None, -1 if reverse else 1)
    later = logs.sum(0) - logs[order].astype(float).cumsum(0)
    want = start * np.exp(logs.sum(0))[:, None] + (added[order] * np.exp(later)[..., None]).sum(0)
    got = run(partial(join, reverse=reverse), backend, {"added": added, "logs": logs, "start": start})
    assert worst_error(got, want, 0) <= BOUNDS[FLOAT32].outputs


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize(("strips", "multiprocessors"), [(1, 4), (1, 17), (2, 8), (2, 132)])
def test_a_state_and_its_gradient_from_summaries_alone(strips, multiprocessors, dtype):
    inputs = sample(530, dtype, batch=2, headdim=16)
    inputs["A"] /= 200  # the state must still matter many tiles later
    with_dy = with_output_gradients(inputs, on_state=False)
    with forced_schedule(multiprocessors, lambda c: (c.strips, c.schedule.handover) == (strips, DELIVER)):
        state = run(result(STATES, "final_state"), "auto", inputs)
        gradient = run(result(STATE_GRADIENT, "dinitial_state"), "auto", with_dy)
    assert_matches_reference((None, state), inputs, dt_softplus=True)
    want = expected_gradients(with_dy, dt_softplus=True)["initial_state"]
    assert worst_error(gradient, want, 1) <= BOUNDS[dtype].gradients
