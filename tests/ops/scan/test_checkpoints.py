"""States from inside a prefill."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ArgumentError, conv1d, ssd
from ssdnumba.dtypes import FLOAT32, accumulation_dtype
from tests.harness import assert_matches_reference, assert_same_bits, both_devices, every_backend, gpu_backends, run
from tests.ops.scan.hard_inputs import sample
from tests.ops.scan.strategies import BY_TOKEN, scans


@every_backend
@given(data=st.data())
def test_a_checkpoint_is_the_final_state_of_a_prefix(backend, data):
    scan = data.draw(scans(backend))
    seqlen, offsets = scan.sizes["seqlen"], scan.offsets
    places = [(row, 0, seqlen) for row in range(scan.sizes["batch"])]
    places = places if offsets is None else [(0, *offsets[i : i + 2]) for i in range(len(offsets) - 1)]
    count, lengths = len(places), [stop - start for _, start, stop in places]
    tokens = [data.draw(st.sampled_from([0, n, min(n, 64)]) | st.integers(0, n)) for n in lengths]
    order = np.array(data.draw(st.permutations(range(2 * count + 1))), np.int32)
    finals, rows = order[:count], np.where([data.draw(st.integers(0, 4)) for _ in places], order[count:-1], -1)
    shape = 2 * count + 1, *(scan.sizes[name] for name in ("nheads", "headdim", "dstate"))
    before = np.random.default_rng(scan.seed).standard_normal(shape).astype(accumulation_dtype(scan.dtypes["x"]))
    pool, plain = before.copy(), before.copy()
    checkpoints = {"checkpoint_offsets": np.array(tokens, np.int64), "checkpoint_indices": rows}

    y, _ = scan.run(
        ssd,
        scan.inputs | checkpoints | {"initial_state": pool, "final_state": pool, "state_indices": finals},
        batch_invariant=(invariant := data.draw(st.booleans())),
    )
    assert_matches_reference((y, pool[finals]), scan.inputs | {"initial_state": before[finals]}, **scan.options)
    for (batch, start, _), length, final, row in zip(places, tokens, finals, rows, strict=True):
        if row >= 0:
            prefix = {
                n: a[batch : batch + 1, start : start + length] if n in BY_TOKEN else a
                for n, a in scan.inputs.items()
                if n != "cu_seqlens"
            }
            assert_matches_reference(
                (None, pool[row, None]), prefix | {"initial_state": before[final, None]}, **scan.options
            )
    untouched = np.setdiff1d(order, [*finals, *rows])
    assert_same_bits(pool[untouched], before[untouched])
    if invariant:
        indices = {"initial_state": plain, "final_state": plain, "state_indices": finals}
        assert_same_bits(y, scan.run(ssd, scan.inputs | indices, batch_invariant=True)[0])


def conv_call(length):
    random = np.random.default_rng(0)
    x, weight, pool = (random.standard_normal(shape, FLOAT32) for shape in [(1, 80, 12), (12, 4), (9, 12, length)])
    return {
        "x": x,
        "weight": weight,
        "initial_state": pool,
        "final_state": pool,
        "cu_seqlens": np.array([0, 2, 2, 9, 80]),
    }


@both_devices
@pytest.mark.parametrize("length", [3, 5])
def test_the_convolutions(backend, length):
    call = conv_call(length) | {
        "state_indices": np.array([0, 1, 2, 3]),
        "initial_state_indices": np.array([4, 1, -1, 3]),
    }
    before, tokens, rows = call["initial_state"].copy(), [1, 0, 7, 40], [4, 5, -1, 7]  # the first overwrites its source
    run(conv1d, backend, call | {"checkpoint_offsets": np.array(tokens), "checkpoint_indices": np.array(rows)})
    for row, source, inputs in [(4, 4, slice(1)), (0, 4, slice(2)), (5, 1, slice(0)), (7, 3, slice(9, 49))]:
        assert_same_bits(
            call["final_state"][row], np.concatenate([before[source], call["x"][0, inputs].T], 1)[:, -length:]
        )
    assert_same_bits(call["final_state"][[6, 8]], before[[6, 8]])


def scan_call():
    inputs = sample(80, nseqs=9) | {"cu_seqlens": np.array([0, 2, 2, 9, 80])}
    return inputs | {"final_state": inputs["initial_state"]}


BOTH = pytest.mark.parametrize(
    ("function", "make"), [(ssd, scan_call), (conv1d, lambda: conv_call(3))], ids=["ssd", "conv1d"]
)
GOOD = {"state_indices": [0, 1, 2, 3], "checkpoint_offsets": [1, 0, 7, 40], "checkpoint_indices": [4, 5, 6, 7]}


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoint_offsets": [3, 0, 7, 40]}, "checkpoint_offsets holds 3 at index 0; 0 to 2"),
        ({"checkpoint_offsets": [1, 0, -1, 40]}, "checkpoint_offsets holds -1"),
        ({"checkpoint_indices": [4, 5, 6, 9]}, "checkpoint_indices holds 9, but final_state has only 9 rows"),
        ({"checkpoint_indices": [4, 5, 4, 7]}, "holds 4 more than once"),
        ({"checkpoint_indices": [4, 5, 6, 0]}, "checkpoint_indices and state_indices both hold 0"),
        ({"initial_state_indices": [0, 4, 2, 3]}, "reads row 4, which another sequence writes"),
        ({"checkpoint_offsets": None}, "so checkpoint_offsets is needed"),
        ({"checkpoint_indices": None}, "so checkpoint_indices is needed"),
        ({"state_indices": None}, "so state_indices is needed"),
    ],
)
def test_what_the_host_can_see_is_refused(function, make, change, message):
    indices = {name: np.array(values) for name, values in (GOOD | change).items() if values}
    with pytest.raises(ArgumentError, match=message):
        run(function, "cpu", make() | indices)


@gpu_backends
@BOTH
def test_bad_values_on_the_gpu_save_nothing(backend, function, make):
    call, bad = make(), {"checkpoint_offsets": [3, -1, 2**32 + 1, 40], "checkpoint_indices": [4, 5, 6, 2**32 + 7]}
    before = call["final_state"].copy()
    run(function, backend, call | {name: np.array(values) for name, values in (GOOD | bad).items()})
    assert_same_bits(call["final_state"][4:], before[4:])
