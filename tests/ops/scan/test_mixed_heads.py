"""Head tiles that hold the channels of several heads."""

import numpy as np
import pytest

from ssdnumba import ssd, ssd_backward
from ssdnumba.dtypes import BFLOAT16, FLOAT16
from tests.harness import assert_matches_reference, assert_same_bits, forced_schedule, run
from tests.ops.scan.gradients import assert_gradients_match, with_output_gradients
from tests.ops.scan.hard_inputs import OFFSETS, sample

pytestmark = pytest.mark.hopper


def tiled(function, inputs, mixes, head_tiles=1, multiprocessors=132):
    def is_wanted(choice):
        return (choice.bundling.mixes_heads, choice.bundling.head_tiles) == (mixes, head_tiles)

    with forced_schedule(multiprocessors, is_wanted):
        return run(function, "hopper", inputs, dt_softplus=True, batch_invariant=True)


@pytest.mark.parametrize(
    ("headdim", "heads_per_group", "head_tiles", "dstate"),
    [(80, 8, 2, 128), (80, 3, 2, 128), (32, 4, 2, 128), (48, 5, 2, 64), (16, 7, 1, 128), (96, 2, 1, 256)],
)
@pytest.mark.parametrize("variant", ["plain", "gated and packed"])
def test_the_bits_are_those_of_separate_heads(headdim, heads_per_group, head_tiles, dstate, variant):
    sizes = {"nheads": 2 * heads_per_group, "ngroups": 2, "headdim": headdim, "dstate": dstate}
    inputs = sample(230, **sizes)
    if variant != "plain":
        inputs = sample(230, **sizes, nseqs=5) | {"cu_seqlens": OFFSETS, "z": inputs["x"][:, ::-1].copy()}
        inputs["D"] = np.random.default_rng(0).standard_normal((sizes["nheads"], headdim), np.float32)
    results = tiled(ssd, inputs, True, head_tiles, multiprocessors=3)
    assert_matches_reference(results, inputs, dt_softplus=True)
    for got, want in zip(results, tiled(ssd, inputs, False), strict=True):
        assert_same_bits(got, want)
    if dstate < 256 or variant == "plain":
        inputs = with_output_gradients(inputs)
        gradients = tiled(ssd_backward, inputs, True, head_tiles)
        assert_gradients_match(gradients, inputs, dt_softplus=True)
        for got, want in zip(gradients, tiled(ssd_backward, inputs, False), strict=True):
            if want is not None:
                assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["x", "dt", "initial_state"])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_one_heads_nan_reaches_no_neighbour(name, dtype):
    inputs = sample(130, dtype, nheads=4, headdim=32)
    clean = tiled(ssd, inputs, True, 2)
    inputs[name][np.s_[:, 1] if name == "initial_state" else np.s_[:, :, 1]] = np.nan
    y, state = tiled(ssd, inputs, True, 2)
    assert np.isnan(y[:, :, 1]).all()
    assert_same_bits(np.delete(y, 1, 2), np.delete(clean[0], 1, 2))
    assert_same_bits(np.delete(state, 1, 1), np.delete(clean[1], 1, 1))


def test_summaries_keep_each_heads_own_decay():
    inputs = sample(1300, nheads=4, headdim=32)
    inputs["A"][:] = -0.001, -0.01, -0.1, -0.03
    with forced_schedule(5, lambda c: c.bundling.mixes_heads and "summaries" in str(c)):
        assert_matches_reference(run(ssd, "hopper", inputs, dt_softplus=True), inputs, dt_softplus=True)
