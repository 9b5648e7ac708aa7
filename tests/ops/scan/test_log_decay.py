"""The hard cases of a decay for each token. The scan's and the step's properties draw one too."""

import numpy as np
import pytest

from ssdnumba import ArgumentError, ssd, ssd_backward, ssd_step, step_buffer
from ssdnumba.dtypes import FLOAT32
from tests.harness import assert_matches_reference, assert_same_bits, both_devices, every_backend, run
from tests.ops.decode.test_step import token_of
from tests.ops.scan.gradients import assert_gradients_match, with_output_gradients
from tests.ops.scan.hard_inputs import every_backend_and_dtype, sample
from tests.ops.scan.strategies import log_decays, tokens_of


def gated(seqlen, *arguments, **sizes):
    """Gated linear attention: every step is 1, and only `log_decay` decays."""
    inputs = sample(seqlen, *arguments, **{"nheads": 2, "ngroups": 2, "headdim": 16, "dstate": 16} | sizes)
    ones, zeros = np.ones_like(inputs["dt"]), np.zeros_like(inputs["A"])
    given = {name: inputs[name] for name in ("x", "B", "C", "initial_state")}
    return given | {"dt": ones, "A": zeros, "log_decay": log_decays(ones.shape).astype(FLOAT32)}


@every_backend_and_dtype
def test_gated_linear_attention_with_tokens_that_forget_everything(backend, dtype):
    inputs = gated(270, dtype)
    inputs["log_decay"][:, [5, 127, 128]], inputs["log_decay"][:, 64] = -np.inf, -1e30
    assert_matches_reference(run(ssd, backend, inputs), inputs)
    gradients = run(ssd_backward, backend, inputs := with_output_gradients(inputs))
    assert_gradients_match(gradients, inputs)
    assert not gradients.log_decay[:, [5, 64, 127, 128]].any()


@every_backend
def test_documents_and_padding_whose_decay_is_not_a_number(backend):
    seq_idx = np.int32([[3, -1, 0, 1, -1]]).repeat([70, 9, 60, 1, 10], 1)
    inputs = gated(150) | {"seq_idx": seq_idx}
    clean = with_output_gradients(inputs)
    dirty = {"log_decay": np.where(seq_idx[..., None] < 0, np.nan, inputs["log_decay"])}
    assert_matches_reference(run(ssd, backend, inputs | dirty), inputs)
    gradients = run(ssd_backward, backend, clean | dirty)
    assert_gradients_match(gradients, clean)
    assert not gradients.log_decay[:, [*range(70, 80), *range(139, 150)]].any()


@every_backend
def test_tokens_past_the_last_offset_have_no_gradient(backend):
    inputs = with_output_gradients(gated(200, nseqs=2) | {"cu_seqlens": np.int32([0, 40, 130])})
    gradients = run(ssd_backward, backend, inputs)
    assert_gradients_match(gradients, inputs)
    assert not gradients.log_decay[:, 130:].any()


@every_backend
def test_zeros_change_no_bit_and_add_a_tenth_gradient(backend):
    inputs = with_output_gradients(sample(150))
    inputs["z"] = inputs["x"][:, ::-1].copy()
    *nine, _ = run(ssd_backward, backend, inputs | {"log_decay": np.zeros_like(inputs["dt"])}, dt_softplus=True)
    for got, want in zip(nine, run(ssd_backward, backend, inputs, dt_softplus=True), strict=True):
        assert_same_bits(got, want)


@both_devices
def test_steps_continue_a_prefill(backend):
    inputs = gated(45)
    inputs["log_decay"] *= 20
    head, state = run(ssd, backend, tokens_of(inputs, slice(37)))
    steps = [run(ssd_step, backend, token_of(inputs, t) | {"state": state}) for t in range(37, 45)]
    assert_matches_reference((np.concatenate([head, np.stack(steps, 1)], 1), state), inputs)


def test_errors():
    inputs = gated(3)
    with pytest.raises(ArgumentError, match=r"log_decay has shape \(1, 3, 1\); \(batch, seqlen, nheads\)"):
        ssd(**inputs | {"log_decay": inputs["log_decay"][..., :1]})
    state = inputs["initial_state"]
    with pytest.raises(ArgumentError, match="log_decay and buffer are both given"):
        ssd_step(state, **token_of(inputs, 0), buffer=step_buffer(state, 2, inputs["x"].dtype))
