"""`step_buffer`, `ssd_step` with a buffer and drafts, and `ssd_flush`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba import ArgumentError, ArgumentTypeError, reference, ssd_flush, ssd_step, step_buffer
from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, GPU_FLOATS
from ssdnumba.samples import mamba_inputs
from tests.harness import STYLES, assert_matches_reference, assert_same_bits, both_devices, cpu_and_default_gpu, run
from tests.ops.decode.test_step import expanded, token_of
from tests.ops.scan.hard_inputs import sample, with_strong_decay
from tests.ops.scan.strategies import BY_TOKEN
from tests.torch_inputs import assert_near, device_of, torch_inputs


def decode(backend, inputs, pool, rows, steps, max_tokens, styles=None, **options):
    """Each step is its number of tokens, and how many of them each row accepts. The rejected ones are NaN.

    Returns each row's accepted outputs, after a flush.
    """
    buffer = run(
        step_buffer,
        backend if backend == "cpu" else "auto",
        {"state": pool},
        ngroups=inputs["B"].shape[2],
        dtype=inputs["x"].dtype,
        max_tokens=max_tokens,
    )
    fixed = {name: array for name, array in inputs.items() if name not in (*BY_TOKEN, "initial_state")}
    pools, positions, outputs = (
        {"state": pool, "buffer": buffer, "state_indices": np.array(rows)},
        [0] * len(rows),
        [[] for _ in rows],
    )
    for tokens, accepted in steps:
        given = {name: np.full_like(inputs[name][:, :tokens], np.nan) for name in BY_TOKEN if name in inputs}
        for name, array in given.items():
            for index, (position, count) in enumerate(zip(positions, accepted, strict=True)):
                array[index, :count] = inputs[name][index, position : position + count]
        y = run(ssd_step, backend, fixed | given | pools, styles, **options)
        pools["accepted"] = np.array(accepted, np.int32)
        for index, count in enumerate(accepted):
            positions[index] += count
            outputs[index].append(y[index, :count])
    run(ssd_flush, backend, pools | {"A": inputs["A"]}, styles)
    return [np.concatenate(each) for each in outputs]


def assert_as_plain_steps(inputs, outputs, before, after, **options):
    for index, y in enumerate(outputs):
        alone = {name: array[index, None, : len(y)] if name in BY_TOKEN else array for name, array in inputs.items()}
        alone["initial_state"] = before[index, None]
        if after.dtype == FLOAT32:
            assert_matches_reference((y[None], after[index, None]), alone, **options)
        want = reference.ssd(**alone, **options)[1]
        scale = reference.Scan.of(**alone, **options).absolute().run()[1] if want[0, 0].size < 64 else None
        folds = 1 + len(y) // 8  # each rounds a 16-bit state
        bound = BOUNDS[after.dtype].outputs * (1 if after.dtype == FLOAT32 else folds**0.5)
        assert worst_error(after[index, None], want, 1, scale) <= bound


@both_devices
@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_drafts_give_what_plain_steps_over_the_accepted_tokens_give(backend, data):
    draw, sizes = data.draw, st.sampled_from([16, 64, 80, 128, 256]) | st.integers(1, 140)
    batch, ngroups, max_tokens, dtype = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 2)),
        draw(st.integers(1, 8)),
        draw(st.sampled_from(GPU_FLOATS)),
    )
    shape, seed = (ngroups * draw(st.integers(1, 3)), draw(sizes), draw(sizes)), draw(st.integers(0, 2**16))
    lengths = draw(st.lists(st.integers(1, max_tokens), min_size=1, max_size=24))
    steps = [(n, [draw(st.just(n) | st.integers(0, n)) for _ in range(batch)]) for n in lengths]
    inputs = mamba_inputs(batch, sum(lengths), *shape[:2], ngroups, shape[2], dtype, seed)
    for name in draw(st.sets(st.sampled_from(["D", "z"]))):
        del inputs[name]
    inputs |= {name: inputs[name].astype(draw(st.sampled_from(GPU_FLOATS))) for name in ("dt", "A", "C")}
    before = (
        np.random.default_rng(seed).standard_normal((batch + 1, *shape)).astype(draw(st.sampled_from([FLOAT32, dtype])))
    )
    pool, (*rows, spare) = before.copy(), draw(st.permutations(range(batch + 1)))
    styles = draw(st.dictionaries(st.sampled_from([*inputs, "state"]), st.sampled_from(STYLES), max_size=3))
    outputs = decode(backend, inputs, pool, rows, steps, max_tokens, styles, dt_softplus=True)
    assert_as_plain_steps(inputs, outputs, before[rows], pool[rows], dt_softplus=True)
    assert_same_bits(pool[spare], before[spare])


@both_devices
@pytest.mark.parametrize(
    "steps",
    [[(4, [4, 3])] * 3 + [(4, [2, 4])] * 6, [(4, [1, 1])] * 100, [(1, [1, 1])] * 40],
    ids=["a rejection across a fold", "all but the first rejected", "one token"],
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_hard_patterns(backend, steps, dtype):
    inputs = sample(104, dtype, batch=2)
    inputs["A"] /= 50
    pool = inputs["initial_state"].copy()
    outputs = decode(backend, inputs, pool, [0, 1], steps, 4, dt_softplus=True)
    assert_as_plain_steps(inputs, outputs, inputs["initial_state"], pool, dt_softplus=True)


@both_devices
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_a_16_bit_state_gives_the_outputs_of_a_float32_one(backend, dtype):
    inputs, steps = sample(48, dtype), [(4, [4])] * 12
    pool = inputs["initial_state"].astype(dtype)
    want = reference.ssd(**inputs | {"initial_state": pool}, dt_softplus=True)[0]
    assert (
        worst_error(decode(backend, inputs, pool, [0], steps, 4, dt_softplus=True)[0][None], want, 2)
        <= BOUNDS[dtype].outputs
    )


@both_devices
def test_strong_decay_in_float32(backend):
    inputs = with_strong_decay(sample(60, FLOAT32), 0.7)
    pool = inputs["initial_state"].copy()
    assert_as_plain_steps(inputs, decode(backend, inputs, pool, [0], [(3, [3])] * 20, 3), inputs["initial_state"], pool)


@cpu_and_default_gpu
def test_a_new_buffer_is_cleared(backend):
    buffer = run(step_buffer, backend, {"state": np.ones((3, 2, 24, 40), FLOAT32)}, ngroups=1, dtype=BFLOAT16)
    assert not buffer.view(np.uint16).any()


def one_token(**sizes):
    inputs = sample(1, batch=3, nseqs=4, **sizes)
    pool = inputs["initial_state"]
    return token_of(inputs, 0) | {
        "state": pool,
        "buffer": step_buffer(pool, 1, BFLOAT16, 2),
        "state_indices": np.array([3, -1, 0]),
    }


@both_devices
def test_a_step_leaves_the_state_alone_and_padding_leaves_all_alone(backend):
    call = one_token()
    call["x"][1], before = np.nan, call["state"].copy()
    plain = {name: array.copy() for name, array in call.items() if name != "buffer"}
    y = run(ssd_step, backend, expanded(call, 128), dt_softplus=True)
    assert worst_error(y, run(ssd_step, backend, plain, dt_softplus=True).astype(float), 1) <= BOUNDS[BFLOAT16].outputs
    assert not y[1].astype(FLOAT32).any()
    assert_same_bits(call["state"], before)
    assert not call["buffer"][1:3].view(np.uint16).any()

    call["state"][1] = before[1] = -0.0  # which adding zero would change
    for _ in range(2):
        run(ssd_flush, backend, {name: call[name] for name in ("state", "buffer", "A")})
        assert (
            worst_error(call["state"], plain["state"].astype(float) * (np.arange(4) != 1)[:, None, None, None], 1)
            <= BOUNDS[FLOAT32].outputs
        )
        assert_same_bits(call["state"][1:3], before[1:3])


@pytest.mark.gpu
def test_garbage_in_the_buffer_or_the_counts_stays_in_its_rows():
    call = one_token() | {"accepted": np.array([2**40, 1, -5])}
    bits = call["buffer"].view(np.uint16)
    bits[...] = np.random.default_rng(0).integers(0, 2**16, bits.shape)
    before = {name: call[name].copy() for name in ("state", "buffer")}
    run(ssd_step, "portable", call)
    for name, array in before.items():
        assert_same_bits(call[name][1:3], array[1:3])


def with_tokens(call, count):
    return {name: np.repeat(array[:, None], count, 1) if name in BY_TOKEN else array for name, array in call.items()}


@both_devices
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c | {"buffer": c["buffer"][:3]}, "buffer does not fit"),
        (lambda c: c | {"buffer": step_buffer(c["state"], 2, BFLOAT16)}, "buffer does not fit .* and ngroups=1"),
        (lambda c: c | {"buffer": step_buffer(c["state"][:, :, :32], 1, BFLOAT16)}, "buffer does not fit"),
        (lambda c: c | {"buffer": c["buffer"][..., 0]}, "buffer has shape"),
        (lambda c: c | {"B": c["B"].astype(FLOAT32)}, "B has dtype float32, which a buffer of bfloat16 would round"),
        (lambda c: c | {"x": c["x"].astype(FLOAT16)}, "x has dtype float16"),
        (lambda c: c | {"dt": c["x"].copy()}, "dt has shape .* one value for each head"),
        (lambda c: c | {"A": -c["state"][0]}, "A has shape .* one value for each head"),
        (lambda c: with_tokens(c, 3), "3 tokens; 1 to the buffer's max_tokens, 2"),
        (lambda c: with_tokens(c, 2) | {"dt": c["dt"]}, "dt has shape"),
        (lambda c: with_tokens(c, 2) | {"buffer": None}, "token axis, so buffer is needed"),
        (lambda c: c | {"accepted": np.array([1, 1, 3])}, "accepted holds 3"),
        (lambda c: c | {"accepted": np.array([1, 1, 1]), "buffer": None}, "so buffer is needed"),
    ],
)
def test_bad_calls(backend, change, message):
    call = {name: array for name, array in change(one_token()).items() if array is not None}
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        run(ssd_step, backend, call, {"accepted": "host"})


def test_more_cannot_be_accepted_than_the_last_step_had():
    run(ssd_step, "cpu", call := one_token())
    with pytest.raises(ArgumentError, match="last step had 1 tokens"):
        run(ssd_step, "cpu", call | {"accepted": np.array([1, 1, 2])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((3, "bfloat16"), "groups"), ((1, "int8"), "dtype is 'int8'"), ((1, BFLOAT16, 9), "at most 8")],
)
def test_bad_buffers(arguments, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        step_buffer(np.zeros((1, 2, 4, 4), FLOAT32), *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_10000_steps_from_one_graph_with_random_acceptance(dtype):
    steps, drafts, device = 10_000, 4, device_of("portable")
    inputs = torch_inputs("portable", 2, steps * drafts + drafts, 2, dtype=dtype, headdim=16, dstate=32)
    inputs["A"] /= torch.tensor([1, 3000], device=device)  # the second head remembers thousands of tokens
    counts = torch.randint(1, drafts + 1, (steps, 2), device=device)
    state, y = torch.zeros(2, 2, 16, 32, device=device), torch.zeros_like(inputs["x"])
    buffer, rows = step_buffer(state, 1, dtype, drafts), torch.arange(2, device=device)[:, None]
    step, accepted, positions = rows.new_zeros(1), rows.new_zeros(2), torch.arange(drafts, device=device).repeat(2, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = {name: each[rows, positions] if name in BY_TOKEN else each for name, each in inputs.items()}
        y[rows, positions] = ssd_step(state, **tokens, dt_softplus=True, buffer=buffer, accepted=accepted)
        positions += accepted.copy_(counts[step][0])[:, None]
        step += 1
    for _ in range(steps):
        graph.replay()
    ssd_flush(state, buffer, inputs["A"], accepted=accepted)
    for row, length in enumerate(counts.sum(0).tolist()):
        alone = {name: each[row, None, :length] if name in BY_TOKEN else each for name, each in inputs.items()}
        want_y, want_state = map(torch.from_numpy, reference.ssd(**alone, dt_softplus=True))
        assert_near(y[row, None, :length], want_y, dtype, "outputs")
        assert_near(state[row, None].transpose(1, 2), want_state.transpose(1, 2), torch.float32, "outputs")
