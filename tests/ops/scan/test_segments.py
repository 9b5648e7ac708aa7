"""The private operations behind context parallelism."""

import numpy as np
import pytest

from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.ops.scan.kernels.arguments import DELIVER
from ssdnumba.ops.scan.plan import JOIN, STATE_GRADIENT, STATES, TOTAL_DECAY
from ssdnumba.runtime.call import run_call
from tests.harness import assert_matches_reference, cpu_and_default_gpu, forced_schedule, run
from tests.ops.scan.gradients import with_output_gradients
from tests.ops.scan.hard_inputs import sample
from tests.ops.scan.recurrence import expected_gradients


def result(operation):
    return lambda **arguments: run_call(operation, arguments | {"dt_softplus": True})


@cpu_and_default_gpu
@pytest.mark.parametrize(("seqlen", "nheads"), [(0, 3), (1, 1), (700, 35)])
@pytest.mark.parametrize("has_log_decay", [False, True])
def test_the_total_decay(backend, seqlen, nheads, has_log_decay):
    inputs = sample(seqlen, batch=2, nheads=nheads, headdim=8, dstate=8)
    log_decay = -abs(inputs["x"][..., 0]) * has_log_decay
    inputs |= {"log_decay": log_decay} if has_log_decay else {}
    unwritten = {"log": np.full((2, nheads), np.nan, FLOAT32)}
    got = run(result(TOTAL_DECAY), backend, inputs | unwritten)
    want = np.logaddexp(0, inputs["dt"].astype(float) + inputs["dt_bias"]).sum(1) * inputs["A"]
    np.testing.assert_allclose(got, want + log_decay.astype(float).sum(1), rtol=2e-6)


@cpu_and_default_gpu
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("segments", [0, 1, 9])
def test_joined_segments(backend, segments, reverse):
    random = np.random.default_rng(0)
    added, start = (
        random.standard_normal((segments, 3, 1100), np.float32),
        random.standard_normal((3, 1100), np.float32),
    )
    logs, order = -random.random((segments, 3), np.float32), slice(None, None, -1 if reverse else 1)
    later = logs.sum(0) - logs[order].astype(float).cumsum(0)
    want = start * np.exp(logs.sum(0))[:, None] + (added[order] * np.exp(later)[..., None]).sum(0)
    got = run(result(JOIN), backend, {"added": added, "logs": logs, "start": start}, reverse=reverse)
    assert worst_error(got, want, 0) <= BOUNDS[FLOAT32].outputs


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize(("head_tiles", "multiprocessors"), [(1, 4), (1, 17), (2, 8), (2, 132)])
def test_a_state_and_its_gradient_from_summaries_alone(head_tiles, multiprocessors, dtype):
    inputs = sample(530, dtype, batch=2, headdim=16)
    inputs["A"] /= 200  # the state must still matter many chunks later
    with_dy = with_output_gradients(inputs, on_state=False)
    with forced_schedule(multiprocessors, lambda c: (c.bundling.head_tiles, c.handover) == (head_tiles, DELIVER)):
        state = run(result(STATES), "auto", inputs)
        gradient = run(result(STATE_GRADIENT), "auto", with_dy)
    assert_matches_reference((None, state), inputs, dt_softplus=True)
    want = expected_gradients(with_dy, dt_softplus=True)["initial_state"]
    assert worst_error(gradient, want, 1) <= BOUNDS[dtype].gradients
