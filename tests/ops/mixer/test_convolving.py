"""The Hopper scan that convolves x itself, against the separate kernels. They round alike, so no bit may differ."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import mixer, mixer_backward
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.ops.scan.kernels.arguments import REPLAY, RESUME, STREAM_K
from tests.harness import assert_same_bits, convolving, forced_schedule, run
from tests.ops.mixer.test_hard_cases import check, with_dy
from tests.ops.mixer.test_mixer import STATES, sample
from tests.ops.scan.strategies import labels

pytestmark = pytest.mark.hopper
HEADS = 8  # so that the rows are aligned


def assert_same_either_way(function, inputs, schedule=(132, 0), **options):
    """Without summaries, whose cuts would differ."""
    found = []
    for on_chip in (True, False):
        copies = {id(array): array.copy() for array in inputs.values()}
        given = {name: copies[id(array)] for name, array in inputs.items()}
        with convolving(on_chip), forced_schedule(*schedule):
            found.append(run(function, "hopper", given, batch_invariant=True, **options))
    for got, want in zip(*found, strict=True):
        assert (got is None) == (want is None)
        if got is not None:
            assert_same_bits(got, want)
    return found[0]


@st.composite
def calls(draw):
    lengths = draw(st.none() | st.lists(st.sampled_from([0, 1, 2, 3, 61, 64, 65, 66, 200]), min_size=1, max_size=4))
    seqlen = draw(st.integers(1, 330)) if lengths is None else sum(lengths) + draw(st.sampled_from([1, 70]))
    batch = draw(st.integers(1, 3)) if lengths is None else 1
    options = {"headdim": draw(st.sampled_from([8, 64, 80, 128])), "ngroups": draw(st.sampled_from([1, 2]))}
    nseqs = len(lengths) if lengths else batch
    inputs = sample(
        seqlen, batch, HEADS, **options, dstate=draw(st.sampled_from([16, 128])), nseqs=nseqs,
        dtype=draw(st.sampled_from([BFLOAT16, FLOAT16])), seed=draw(st.integers(0, 99)),
    )  # fmt: skip
    shape = *inputs["initial_conv_state"].shape[:2], draw(st.integers(3, 5))
    values = np.random.default_rng(4).standard_normal(shape)
    inputs["initial_conv_state"] = values.astype(draw(st.sampled_from([inputs["zxbcdt"].dtype, FLOAT32])))
    if draw(st.booleans()):
        options["conv_bias"] = None
        del inputs["conv_bias"]
    if lengths:
        inputs["cu_seqlens"] = np.cumsum([0, *lengths])
    elif draw(st.booleans()):
        inputs["seq_idx"] = draw(labels(batch, seqlen))
    schedule = draw(st.sampled_from([3, 5, 13, 20, 132])), draw(st.integers(0, 11))
    return inputs, schedule, options


@given(calls(), st.sets(st.sampled_from(STATES)))
def test_results_and_gradients(call, dropped):
    inputs, schedule, options = call
    inputs = {name: array for name, array in inputs.items() if name not in dropped}
    assert_same_either_way(mixer, inputs, schedule, **options)
    if "seq_idx" not in inputs:
        assert_same_either_way(mixer_backward, with_dy(inputs, options["headdim"]), schedule, **options)


@given(calls(), st.data())
def test_pools_in_place_with_checkpoints(call, data):
    inputs, schedule, options = call
    nseqs = len(inputs["initial_state"])
    for name in STATES:
        inputs[name] = inputs[name.replace("initial", "final")] = np.concatenate([inputs[name]] * 2)

    def rows(offset):
        kept = data.draw(st.lists(st.sampled_from([True, True, False]), min_size=nseqs, max_size=nseqs))
        return np.where(kept, np.arange(nseqs)[::-1] + offset, -1)

    inputs |= {"state_indices": rows(0), "initial_state_indices": rows(0)}
    if data.draw(st.booleans()):
        offsets = data.draw(st.lists(st.sampled_from([0, 1, 2, 64, 65]), min_size=nseqs, max_size=nseqs))
        lengths = np.diff(inputs.get("cu_seqlens", [0, inputs["zxbcdt"].shape[1]]))
        inputs |= {"checkpoint_indices": rows(nseqs), "checkpoint_offsets": np.minimum(offsets, lengths)}
    assert_same_either_way(mixer, inputs, schedule, **options)


@pytest.mark.parametrize(("handover", "multiprocessors"), [(STREAM_K, 3), (REPLAY, 12), (REPLAY, 24), (RESUME, 27)])
def test_the_window_crosses_every_kind_of_cut(handover, multiprocessors):
    inputs = sample(700, nheads=HEADS, headdim=64, ngroups=1, dstate=128, nseqs=1)
    inputs["A"] /= 200  # the state must still matter many chunks later
    with convolving(True), forced_schedule(multiprocessors, lambda c: c.has_cuts and c.handover == handover):
        check("hopper", inputs, headdim=64)
    if handover != RESUME:
        schedule = multiprocessors, lambda choice: choice.has_cuts or choice.bundling.head_tiles == 2
        assert_same_either_way(mixer, inputs, schedule, headdim=64)


def test_only_a_rows_first_document_has_its_initial_window():
    inputs = sample(140, 3, HEADS, headdim=64, ngroups=1, dstate=128, nseqs=3)
    inputs["seq_idx"] = np.repeat([[0, 1, 2], [-1, 0, 0], [0, -1, 1]], [2, 68, 70], 1)
    assert_same_either_way(mixer, inputs, headdim=64)


def test_the_tokens_past_a_sequences_end_may_overflow_float16():
    """Only the token after the last one meets its huge input at a tap that is not 0."""
    inputs = sample(70, nheads=HEADS, headdim=64, ngroups=1, dstate=128, dtype=FLOAT16)
    inner = HEADS * 64
    inputs["zxbcdt"][0, -1, inner : 2 * inner] = 60_000
    inputs["conv_weight"][:inner] = 0, 0, 4, 0
    y, _, state = assert_same_either_way(mixer, inputs, headdim=64)
    assert np.isfinite(y).all()
    assert np.isfinite(state).all()
