"""The mixer's checkpoints, drafts and flush."""

import numpy as np
import pytest
import torch

from ssdnumba import ArgumentError, mixer, mixer_flush, mixer_step, reference, ssd_flush, ssd_step, step_buffer
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from tests.every_call import call_of
from tests.harness import assert_same_bits, both_devices, every_backend, run
from tests.ops.mixer.test_mixer import SIZES, STATES, sample


def expected(inputs, row, tokens, source):
    alone = (
        inputs | {"zxbcdt": inputs["zxbcdt"][row, None, tokens]} | {name: inputs[name][source, None] for name in STATES}
    )
    return reference.mixer(**alone, **SIZES)


@every_backend
def test_checkpoints_fill_both_pools(backend):
    inputs = sample(200, nseqs=4)
    pools = {name: inputs[name].copy() for name in STATES}
    pools |= {name.replace("initial", "final"): pool for name, pool in pools.items()}
    indices = {
        "cu_seqlens": [0, 70, 200],
        "state_indices": [0, 1],
        "checkpoint_offsets": [2, 100],
        "checkpoint_indices": [3, 2],
    }
    run(mixer, backend, inputs | pools | {name: np.array(values) for name, values in indices.items()}, **SIZES)
    for row, tokens, source in [(3, slice(2), 0), (2, slice(70, 170), 1)]:
        _, conv_state, state = expected(inputs, 0, tokens, source)
        assert_same_bits(pools["final_conv_state"][row], conv_state[0].astype(BFLOAT16))
        assert worst_error(pools["final_state"][row], state[0], None) <= MIXER_BOUNDS[BFLOAT16].outputs


@both_devices
@pytest.mark.parametrize(
    ("dtype", "drafts", "length"), [(BFLOAT16, 4, 3), (FLOAT32, 8, 3), (BFLOAT16, 2, 6), (FLOAT32, 1, 3)], ids=str
)
def test_rejected_drafts_leave_neither_state(backend, dtype, drafts, length):
    inputs, random, rows = sample(100, batch=3, dtype=dtype, nseqs=4), np.random.default_rng(0), [2, -1, 0]
    inputs["initial_conv_state"] = random.standard_normal((4, len(inputs["conv_weight"]), length)).astype(dtype)
    fixed = {name: array for name, array in inputs.items() if name not in STATES}
    pools = {
        "conv_state": inputs["initial_conv_state"].copy(),
        "state": inputs["initial_state"].copy(),
        "state_indices": np.array(rows),
    }
    pools["buffer"], outputs = step_buffer(pools["state"], SIZES["ngroups"], dtype, drafts), [[], [], []]
    for _ in range(12):
        tokens = random.integers(1, drafts + 1)
        accepted, zxbcdt = random.integers(0, tokens + 1, 3), np.full_like(inputs["zxbcdt"][:, :tokens], np.nan)
        for index, count in enumerate(accepted):
            zxbcdt[index, :count] = inputs["zxbcdt"][index, len(outputs[index]) :][:count]
        y = run(
            mixer_step, backend, fixed | pools | {"zxbcdt": zxbcdt if drafts > 1 else zxbcdt[:, 0]}, **SIZES
        ).reshape(3, tokens, -1)
        assert not y[1].astype(FLOAT32).any()
        pools["accepted"] = accepted
        for index, count in enumerate(accepted):
            outputs[index] += list(y[index, :count])
    run(mixer_flush, backend, pools | {"A": inputs["A"]})

    for index, row in [(0, 2), (2, 0)]:
        y, _, state = expected(inputs, index, slice(len(outputs[index])), row)
        assert worst_error(np.array(outputs[index]), y[0], None) <= MIXER_BOUNDS[dtype].outputs
        assert worst_error(pools["state"][row], state[0], None) <= MIXER_BOUNDS[dtype].outputs
        xBC = inputs["zxbcdt"][index, : len(outputs[index]), 64:-4].T
        assert_same_bits(
            pools["conv_state"][row], np.concatenate([inputs["initial_conv_state"][row], xBC], 1)[:, -length:]
        )
    assert_same_bits(pools["conv_state"][1::2], inputs["initial_conv_state"][1::2])


@both_devices
def test_bad_calls_change_neither_pool(backend):
    inputs = sample(3, nseqs=1)
    pools = {"conv_state": inputs.pop("initial_conv_state"), "state": inputs.pop("initial_state")}
    buffer = step_buffer(pools["state"], SIZES["ngroups"], BFLOAT16, 2)
    for more, message in [({}, "so buffer is needed"), ({"buffer": buffer}, "the step has 3 tokens")]:
        with pytest.raises(ArgumentError, match=message):
            run(mixer_step, backend, inputs | pools | more, **SIZES)
    with pytest.raises(ArgumentError, match="conv_state has 127 channels"):
        run(
            mixer_flush, backend, pools | {"conv_state": pools["conv_state"][:, 1:], "buffer": buffer, "A": inputs["A"]}
        )


@pytest.mark.parametrize("garbage", [[2**30, 0, 0], [-1, 0, 0], [1, 2, 0], [5, 3, 0], [1, 1, 18]], ids=str)
@pytest.mark.parametrize("function", [mixer_step, mixer_flush, ssd_step, ssd_flush], ids=lambda each: each.__name__)
def test_the_cpu_refuses_a_buffer_that_no_step_wrote(function, garbage):
    arguments = call_of(function, "cpu")
    arguments["buffer"] = step_buffer(arguments["state"], 1, BFLOAT16, 2)
    arguments["buffer"].view(torch.int32)[1, 0, 0, :3] = torch.tensor(garbage)
    before = {name: arguments[name].clone() for name in ("state", "conv_state", "buffer") if name in arguments}
    with pytest.raises(ArgumentError, match="row 1 of buffer"):
        function(**arguments)
    for name, tensor in before.items():
        assert torch.equal(arguments[name].view(torch.int16), tensor.view(torch.int16))
