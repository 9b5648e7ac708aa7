from itertools import pairwise

import numpy as np
import pytest

import ssdnumba
from ssdnumba import ArgumentError, ArgumentTypeError
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.ops.mamba3.plan import MAMBA3, MAMBA3_BACKWARD
from ssdnumba.ops.scan.kernels.arguments import REPLAY, RESUME, STREAM_K
from ssdnumba.plan.catalogue import Model, example, kernels_for
from tests.harness import assert_same_bits, every_backend, forced_schedule, gpu_backends, in_float64
from tests.ops.mamba3 import calls
from tests.ops.mamba3.calls import BY_TOKEN, FINAL, INITIAL, STATE, check, inputs_for
from tests.ops.scan.test_plans import H100

BOUNDS = MIXER_BOUNDS[BFLOAT16]


def assert_as_in_float64(found, inputs, names):
    """By the plain bounds. The properties check the CPU's float64, which takes long sequences in its stride."""
    exact = in_float64(inputs)
    wanted = calls.forward("cpu", exact) | calls.backward("cpu", exact)
    bounds = MIXER_BOUNDS[inputs["x"].dtype]
    for name in names:
        bound = bounds.gradients if name.startswith("d") else bounds.outputs
        assert worst_error(found[name], wanted[name], None) <= bound, name
    return wanted


@every_backend
@pytest.mark.parametrize("lengths", [[1] * 9, [63, 64, 0, 65], [129, 1, 128]], ids=str)
def test_the_look_ahead_crosses_chunks_and_stops_at_a_sequences_end(backend, lengths):
    inputs = inputs_for(lengths, padding=3)
    starts = [token for start, stop in pairwise(inputs["cu_seqlens"]) for token in range(start, stop, 64)]
    inputs["dt"][0, starts], inputs["trap"][0, starts] = 1, -3  # these give the token before them a heavy weight
    check(backend, inputs)


@gpu_backends
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("sizes", [(8, 64, 1, 128, 32), (2, 136, 1, 128, 64), (2, 328, 2, 64, 16)], ids=str)
@pytest.mark.parametrize("multiprocessors", [2, 132])
def test_a_models_sizes(backend, dtype, sizes, multiprocessors):
    inputs = inputs_for([300], dtype, sizes, batch=1)
    with forced_schedule(multiprocessors, 0):
        found = calls.forward(backend, inputs) | calls.backward(backend, inputs)
    assert_as_in_float64(found, inputs, found.keys() - {"final_state_angle"})


@gpu_backends
@pytest.mark.parametrize(("handover", "multiprocessors"), [(STREAM_K, 3), (REPLAY, 12), (RESUME, 11)])
def test_a_cut_in_the_middle_of_a_sequence(backend, handover, multiprocessors):
    with forced_schedule(multiprocessors, lambda choice: choice.has_cuts and choice.handover == handover):
        check(backend, {name: each for name, each in inputs_for([390], batch=1).items() if name != "dfinal_state_ssm"})


@every_backend
def test_angles_that_go_round_thousands_of_times(backend):
    """A plain running sum of the torques would leave the gradient of the angles mostly rounding."""
    inputs = inputs_for([65536], sizes=(2, 8, 1, 16, 4), batch=1, states=False)
    inputs["angles"], inputs["dt"] = abs(inputs["angles"]), np.full_like(inputs["dt"], 0.3)
    inputs["log_decay"][:] = -0.02, -2
    found = calls.forward(backend, inputs) | calls.backward(backend, inputs)
    wanted = assert_as_in_float64(found, inputs, found.keys() - {"final_state_angle"})
    for name in ("dangles", "ddt"):  # for each head, since the one that forgets fast is the hard one
        assert worst_error(found[name], wanted[name], 2) <= BOUNDS.gradients, name


@every_backend
@pytest.mark.parametrize("log_decay", [0, 0.01, -400, -np.inf])
def test_any_decay(backend, log_decay):
    inputs = inputs_for([140], batch=1)
    inputs["log_decay"][:, ::3] = log_decay
    check(backend, inputs)


@every_backend
def test_a_token_with_no_share_in_its_own_output(backend):
    """With nothing remembered either, y is tiny. Taking the next token's weight off again would leave its rounding."""
    inputs = inputs_for([140], batch=1, states=False)
    inputs |= {"trap": np.full_like(inputs["trap"], -12), "log_decay": np.full_like(inputs["dt"], -400)}
    del inputs["D"]
    found = calls.forward(backend, inputs) | calls.backward(backend, inputs)
    assert_as_in_float64(found, inputs, ["out", "dx", "dB", "dC", "ddt", "dtrap"])
    assert not found["dangles"].any()


@every_backend
def test_angles_that_are_a_broadcast(backend):
    inputs = inputs_for([140], batch=2)
    shared = inputs["angles"][:, :, :1].copy()
    spread = np.broadcast_to(shared, inputs["angles"].shape)
    first, *others = (check(backend, inputs | {"angles": each}) for each in (shared, spread, spread.copy()))
    for found in others:
        assert_same_bits(found["out"], first["out"])


@every_backend
@pytest.mark.parametrize("name", BY_TOKEN)
def test_a_nan_shows_and_stays_in_its_sequence(backend, name):
    inputs = inputs_for([70, 5, 70])
    clean = calls.forward(backend, inputs, batch_invariant=True)
    inputs[name][0, 72] = np.nan
    found = calls.forward(backend, inputs, batch_invariant=True)
    assert np.isnan(found["out"][0, 72].astype(FLOAT32)).all()
    assert_same_bits(*(np.delete(each["out"], np.s_[70:75], 1) for each in (found, clean)))
    for part in FINAL:
        assert_same_bits(found[part][::2], clean[part][::2])


@every_backend
def test_a_prefill_goes_on_as_another_and_as_steps(backend):
    inputs = calls.of_forward(inputs_for([150], sizes=(4, 64, 1, 128, 32), batch=2))
    want, final = ssdnumba.reference.mamba3(**calls.with_tuples(inputs))

    def part(tokens):
        return inputs | {name: inputs[name][:, tokens] for name in BY_TOKEN}

    first = calls.forward(backend, part(np.s_[:64]))
    second = calls.forward(backend, part(np.s_[64:130]) | dict(zip(INITIAL, map(first.get, FINAL), strict=True)))
    state = dict(zip(STATE, map(second.get, FINAL), strict=True))
    steps = [
        calls.step(backend, {k: v for k, v in part(t).items() if k not in INITIAL} | state) for t in range(130, 150)
    ]
    got = np.concatenate([first["out"], second["out"], np.stack(steps, 1)], 1)
    assert worst_error(got, want, 1) <= BOUNDS.outputs
    assert worst_error(state["state_ssm"], final[1], 1) <= BOUNDS.outputs
    calls.assert_same_angles(state["state_angle"], final[0], 1e-4)


@every_backend
def test_the_same_call_gives_the_same_bits_and_other_float_types_the_same_values(backend):
    inputs = inputs_for([200, 77])
    first = calls.forward(backend, inputs) | calls.backward(backend, inputs)
    wider = inputs | {name: inputs[name].astype(FLOAT32) for name in ("trap", "angles")}
    for name, again in (calls.forward(backend, wider) | calls.backward(backend, wider)).items():
        assert_same_bits(again.astype(first[name].dtype), first[name])


@pytest.mark.gpu
def test_wild_offsets_on_the_gpu_stay_inside_every_tensor():
    inputs = inputs_for([50, 50, 50, 50]) | {"cu_seqlens": np.array([7, 150, -3, 2**30, 90], np.int32)}
    for backend in ("auto", "portable"):
        assert calls.forward(backend, inputs).keys() == {"out", *FINAL}
        assert "dangles" in calls.backward(backend, inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"angles": np.zeros((1, 3, 4, 17), FLOAT32)}, ArgumentError, "angles has 17 .* at most 16"),
        ({"angles": np.zeros((1, 3, 2, 8), FLOAT32)}, ArgumentError, r"angles has shape \(1, 3, 2, 8\)"),
        ({"trap": None}, ArgumentTypeError, "trap is None"),
        (
            {"initial_state": np.zeros((1, 4, 16, 32), FLOAT32)},
            ArgumentTypeError,
            "initial_state is a ndarray; a Mamba3State",
        ),
        (
            {"initial_state": (np.zeros((1, 4, 8), FLOAT32), None, None, None)},
            ArgumentError,
            "initial_state_ssm is needed",
        ),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        ssdnumba.mamba3(**calls.of_forward(inputs_for([3], batch=1, states=False)) | change)


def test_pools_of_different_sizes():
    inputs = calls.of_forward(inputs_for([1], batch=1, states=False))
    angle, *others = calls.random_state(STATE, 3, inputs).values()
    with pytest.raises(ArgumentError, match="state_angle has 2 rows and state_ssm has 3"):
        ssdnumba.mamba3_step(
            (angle[:2], *others), **inputs | {name: inputs[name][:, 0] for name in BY_TOKEN}, state_indices=[0]
        )


@pytest.mark.parametrize(("dstate", "backend"), [(64, "hopper"), (128, "hopper"), (192, "portable")])
def test_k_and_q_stay_on_the_chip_and_precompile_covers_every_length(dstate, backend):
    known = set(kernels_for(Model(BFLOAT16, 64, dstate, backward=True, mamba3=True), H100.capability))
    for operation in (MAMBA3, MAMBA3_BACKWARD):
        for batch, seqlen, nheads in [(1, 5, 1), (8, 2048, 64), (1, 65536, 24), (131, 300, 3)]:
            sizes = {"batch": batch, "seqlen": seqlen, "nheads": nheads, "ngroups": 1}
            call = example(
                operation, sizes | {"headdim": 64, "dstate": dstate, "nangles": 32}, BFLOAT16, {"z": BFLOAT16}
            )
            plan = operation.plan(call.layouts, call.options, H100)
            assert plan.backend == backend and set(plan.kernels) <= known
            assert ("rotate" in [kernel.name for kernel in plan.kernels]) == (backend == "portable")
