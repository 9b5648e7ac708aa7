"""Every written tensor against every other."""

import numpy as np
import pytest
import torch

from ssdnumba import ArgumentError, cumsum, explain, ssd, ssd_step
from ssdnumba_adapters import torch as adapter
from tests.harness import every_backend
from tests.torch_inputs import assert_equal, device_of, token_of, torch_inputs


@every_backend
@pytest.mark.parametrize("scan", [ssd, adapter.ssd])
def test_two_written_tensors_that_overlap_are_refused(backend, scan):
    inputs = torch_inputs(backend, 1, 128, 2)
    out = torch.zeros_like(inputs["x"])
    with pytest.raises(ArgumentError, match="out is written, and shares memory with final_state"):
        scan(**inputs, out=out, final_state=out.view(1, 2, 64, 128))
    with pytest.raises(ArgumentError, match="state is written, and shares memory with out"):
        ssd_step(out.view(1, 2, 64, 128), **token_of(inputs), out=out[:, 5])
    assert not out.any()


def test_indices_that_would_be_overwritten_are_refused():
    inputs, state = torch_inputs("cpu", 1, 4, 2), torch.zeros(1, 2, 64, 128)
    with pytest.raises(ArgumentError, match="shares memory with state_indices"):
        ssd(**inputs, final_state=state, state_indices=state.view(torch.int32)[0, 0, 0, :1])


@every_backend
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_final_state_one_row_from_the_initial_one(backend, shift):
    inputs, pool = torch_inputs(backend, 200, 3, 2), torch.randn(202, 2, 64, 128, device=device_of(backend))
    want = ssd(**inputs, initial_state=pool[1:-1], backend=backend)
    assert_equal(ssd(**inputs, initial_state=pool[1:-1], final_state=pool[1 + shift :][:200], backend=backend), want)


@every_backend
def test_written_tensors_that_hold_inputs(backend):
    inputs = torch_inputs(backend, 3, 128, 2)
    want, x = ssd(**inputs, backend=backend), inputs["x"].clone()
    y, state = ssd(**inputs | {"x": x}, final_state=x.view(3, 2, 64, 128), backend=backend)
    assert_equal((y, state), (want[0], want[1].bfloat16()))
    token = token_of(inputs) | {"B": state.flip(0)[:, :1, 0]}
    expected = ssd_step(copy := state.flip(0), **token)
    state = state.flip(0)
    assert_equal((ssd_step(state, **token | {"B": state[:, :1, 0]}), state), (expected, copy))


def test_a_sum_in_place_and_shifted():
    values = np.ones(9, np.float32)
    np.testing.assert_array_equal(cumsum(values[:-1], out=values[1:]), np.arange(1, 9))


@every_backend
def test_tensors_that_only_interleave_need_no_copy(backend):
    inputs, page = torch_inputs(backend, 2, 128, 2), torch.zeros(2, 3, 128, 2, 64, device=device_of(backend)).bfloat16()
    want = ssd(**inputs, backend=backend)
    views = {"x": page[:, 0].copy_(inputs["x"]), "out": page[:, 1], "final_state": page[:, 2].view(2, 2, 64, 128)}
    assert "copy" not in str(explain(**inputs | views, backend=backend))
    assert_equal(ssd(**inputs | views, backend=backend), (want[0], want[1].bfloat16()))
