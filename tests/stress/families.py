"""Launches every family of kernels on small ragged inputs, in buffers of their exact sizes. For compute-sanitizer."""

import numpy as np

from ssdnumba import (
    MixerPool,
    add_rmsnorm,
    add_rmsnorm_backward,
    cumsum,
    mamba3,
    mamba3_backward,
    mamba3_step,
    mixer,
    mixer_backward,
    mixer_flush,
    mixer_step,
    ssd,
    ssd_backward,
    ssd_chunked,
    ssd_step,
    step_buffer,
)
from ssdnumba.cli.devices import to_gpu, to_numpy
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, STREAM_K
from ssdnumba.ops.scan.plan import JOIN, STATES, TOTAL_DECAY
from ssdnumba.samples import cutlass_inputs, mixer_inputs
from tests.harness import convolving, forced_schedule
from tests.ops.mamba3 import calls
from tests.ops.scan.hard_inputs import OFFSETS, sample
from tests.ops.scan.test_segments import result


def launch(function, inputs, **options):
    tensors = {name: to_gpu(np.ascontiguousarray(array)) for name, array in inputs.items()}
    results = function(**calls.with_tuples(tensors), **options)
    to_numpy(next(iter(tensors.values())))  # waits for the GPU
    return results


def call(function, inputs, **options):
    results = launch(function, inputs, **options)
    first = to_numpy(results[0] if isinstance(results, tuple) else results)
    assert np.isfinite(first.astype(FLOAT32)).all()


def ragged(dtype=BFLOAT16, **sizes):
    inputs = sample(230, dtype, nseqs=5, **sizes) | {"cu_seqlens": OFFSETS}
    return inputs | {"z": inputs["x"]}


def hopper_forward():
    call(ssd, ragged(headdim=80), dt_softplus=True)
    call(ssd, sample(130, nheads=1, dstate=256), dt_softplus=True, batch_invariant=True)
    for handover, batch, multiprocessors in ((STREAM_K, 3, 2), (REPLAY, 1, 3), (RESUME, 1, 3)):
        with forced_schedule(multiprocessors, lambda c, way=handover: c.has_cuts and c.schedule.handover == way):
            call(ssd, sample(330, batch=batch), dt_softplus=True)


def hopper_backward():
    for inputs in (ragged(headdim=80), sample(300, nheads=9, headdim=24, dstate=64)):
        call(ssd_backward, inputs | {"dy": inputs["x"], "log_decay": -abs(inputs["dt"])}, dt_softplus=True)
    with forced_schedule(1, 0):  # for parts of 128 columns
        call(ssd_backward, (inputs := sample(200, nheads=3, dstate=128)) | {"dy": inputs["x"]}, dt_softplus=True)


def mixed_heads():
    with forced_schedule(3, lambda c: c.bundling.mixes_heads):
        call(ssd, inputs := ragged(nheads=4, headdim=32), dt_softplus=True)
        call(ssd_backward, inputs | {"dy": inputs["x"]}, dt_softplus=True)


def serving():
    indices = {
        "state_indices": np.arange(5),
        "checkpoint_indices": np.arange(5, 10),
        "checkpoint_offsets": np.diff(OFFSETS) // 2,
    }
    for backend in ("hopper", "portable"):
        call(ssd, ragged() | indices | {"final_state": np.zeros((10, 2, 64, 128), FLOAT32)}, backend=backend)
    for dtype, headdim, dstate in ((BFLOAT16, 80, 128), (FLOAT32, 7, 133)):
        inputs = {name: to_gpu(array) for name, array in mixer_inputs(3, 5, 2, headdim, 1, dstate, dtype).items()}
        conv_state, state = (
            to_gpu(np.ones((4, 2 * headdim + 2 * dstate, 3), dtype)),
            to_gpu(np.ones((4, 2, headdim, dstate), dtype)),
        )
        rows, buffer = {"state_indices": [3, -1, 0], "accepted": [5, 0, 4]}, step_buffer(state, 1, dtype, 5)
        for _ in range(5):
            mixer_step(conv_state, state, **inputs, headdim=headdim, buffer=buffer, **rows)
        mixer_flush(conv_state, state, buffer, inputs["A"], **rows)
        assert np.isfinite(to_numpy(state).astype(FLOAT32)).all()


def pools():
    for dtype, nheads, headdim, dstate in ((BFLOAT16, 6, 80, 200), (FLOAT32, 2, 7, 13)):
        weights = mixer_inputs(3, 5, nheads, headdim, 2, dstate, dtype)
        drafts, tokens = to_gpu(weights["zxbcdt"]), to_gpu(weights.pop("zxbcdt")[:, 0].copy())
        pool = MixerPool(
            4, **{name: to_gpu(a) for name, a in weights.items()}, headdim=headdim, ngroups=2, max_tokens=5
        )
        rows, wild = (to_gpu(np.array(each)) for each in ([3, -1, 0], [2**40, 1, -9]))
        pool.prefill(drafts, rows, from_rows=wild)
        for counts in (rows, wild):
            pool.step(drafts, rows)
            pool.accept(rows, counts)
            pool.step(tokens, rows)
        pool.copy(rows, wild)
        pool.write(wild, *pool.read(rows))
        assert np.isfinite(to_numpy(pool.read(wild)[1])).all()


def portable():
    for dtype in (BFLOAT16, FLOAT32):
        inputs = ragged(dtype, headdim=20, dstate=72)
        call(ssd, inputs, dt_softplus=True, backend="portable")
        for multiprocessors in (1, 132):  # for both widths of dstate's parts
            with forced_schedule(multiprocessors, 0):
                call(ssd_backward, inputs | {"dy": inputs["x"]}, dt_softplus=True, backend="portable")
    for handover, batch, blocks in ((STREAM_K, 3, 4), (REPLAY, 1, 4), (RESUME, 1, 5)):
        with forced_schedule(blocks, lambda c, way=handover: c.has_cuts and c.handover == way):
            call(ssd, sample(330, batch=batch), dt_softplus=True, backend="portable")


def chunked_and_repack():
    for chunk in (40, 7):  # TMA cannot read lines of 21 tokens
        call(ssd_chunked, cutlass_inputs(1, 3, chunk, 2, 64, 1, 128, BFLOAT16))


def step_and_cumsum():
    for dstate in (128, 13):
        inputs = sample(1, batch=3, headdim=20, dstate=dstate, nseqs=4)
        token = {name: inputs[name][:, 0] for name in ("x", "dt", "B", "C")}
        pool = {"state": inputs["initial_state"], "state_indices": np.array([3, -1, 0])}
        call(ssd_step, token | pool | {"A": inputs["A"]}, dt_softplus=True)
    call(cumsum, {"a": np.ones((3, 5001), FLOAT32)})


def segments():
    total = sample(300, nheads=3) | {"log": np.zeros((1, 3), FLOAT32)}
    call(result(TOTAL_DECAY), total)
    call(result(JOIN), {"added": np.ones((5, 3, 70), FLOAT32), "logs": np.zeros((5, 3), FLOAT32)}, reverse=True)
    with forced_schedule(4, lambda c: c.schedule.handover == DELIVER):
        call(result(STATES), sample(400))


def mixers():
    for dtype, nheads, headdim in ((BFLOAT16, 8, 64), (FLOAT32, 3, 7)):
        inputs, sizes = mixer_inputs(1, 230, nheads, headdim, 1, 16, dtype), {"headdim": headdim}
        conv_states, states = (
            np.ones((5, len(inputs["conv_weight"]), 3), dtype),
            np.ones((5, nheads, headdim, 16), FLOAT32),
        )
        packed = inputs | {"cu_seqlens": OFFSETS, "initial_conv_state": conv_states}
        call(mixer, packed, **sizes, A_is_log=True)
        for given in (inputs, packed):
            call(mixer_backward, given | {"dy": inputs["zxbcdt"][..., : nheads * headdim]}, **sizes)
        step = {"zxbcdt": inputs["zxbcdt"][0, :3], "state_indices": np.array([4, -1, 0])}
        call(mixer_step, inputs | step | {"conv_state": conv_states, "state": states}, **sizes)


def convolving_scans():
    inputs = mixer_inputs(1, 330, 8, 80, 1, 16, BFLOAT16)
    conv_states, states = np.ones((5, len(inputs["conv_weight"]), 3), FLOAT32), np.ones((5, 8, 80, 16), FLOAT32)
    pools = {"initial_conv_state": conv_states, "final_conv_state": conv_states}
    pools |= {"initial_state": states, "final_state": states}
    with convolving(on_chip=True):
        call(mixer, inputs | pools | {"cu_seqlens": OFFSETS}, headdim=80)
        call(mixer, inputs | {"seq_idx": np.arange(330)[None] // 100 - 1}, headdim=80)
        with forced_schedule(7, lambda c: c.has_cuts):
            call(mixer_backward, inputs | {"dy": inputs["zxbcdt"][..., :640]}, headdim=80)
        with forced_schedule(24, lambda c: c.cuts[0] > 0):
            prompt = {"cu_seqlens": np.array([0, 300]), "state_indices": np.array([4])}
            call(mixer, inputs | pools | prompt, headdim=80)


def layer_steps():
    for dtype, nheads, ngroups, headdim, dstate in ((BFLOAT16, 40, 1, 80, 128), (FLOAT32, 6, 3, 8, 200)):
        inputs = mixer_inputs(3, 1, nheads, headdim, ngroups, dstate, dtype) | {"state_indices": np.array([4, -1, 0])}
        inputs["conv_state"] = np.ones((5, len(inputs["conv_weight"]), 6), dtype)
        inputs["state"] = np.ones((5, nheads, headdim, dstate), dtype)
        call(mixer_step, inputs, headdim=headdim, ngroups=ngroups, group_size=nheads * headdim, A_is_log=True)


def residual_norms():
    for channels in (1000, 7, 9000):
        x, weight = np.ones((5, channels), BFLOAT16), np.ones(channels, BFLOAT16)
        call(add_rmsnorm, {"x": x, "residual": x.astype(FLOAT32), "weight": weight})
        call(add_rmsnorm_backward, {"dy": x, "total": x.astype(FLOAT32), "weight": weight}, residual_dtype=FLOAT32)


def documents():
    seq_idx = np.repeat([[-1, 0, 1, -1, 2], [0, 0, 1, 1, -1]], [3, 70, 1, 90, 36], 1)
    indices = {
        "state_indices": np.array([1, 0]),
        "checkpoint_indices": np.array([2, 3]),
        "checkpoint_offsets": np.array([0, 190]),
    }
    for backend, headdim in (("hopper", 64), ("portable", 7)):
        inputs, pool = (
            sample(200, batch=2, headdim=headdim) | {"seq_idx": seq_idx},
            np.ones((4, 2, headdim, 128), FLOAT32),
        )
        call(ssd, inputs | indices | {"initial_state": pool, "final_state": pool}, dt_softplus=True, backend=backend)
        call(ssd_backward, inputs | {"dy": inputs["x"]}, dt_softplus=True, backend=backend)
    inputs = mixer_inputs(2, 200, 8, 64, 1, 16, BFLOAT16) | {"seq_idx": seq_idx}
    call(mixer, inputs, headdim=64)
    call(mixer_backward, inputs | {"dy": inputs["zxbcdt"][..., :512]}, headdim=64)


def mamba3_step_inputs(dtype, sizes, rows):
    """With a pool of four states."""
    token = calls.of_forward(calls.inputs_for([1], dtype, sizes, batch=len(rows), states=False))
    token |= {name: token[name][:, 0] for name in calls.BY_TOKEN} | {"state_indices": rows}
    return token | calls.random_state(calls.STATE, 4, token)


def mamba3_scans():
    for dtype, sizes in ((BFLOAT16, (2, 64, 1, 128, 32)), (FLOAT32, (3, 7, 3, 71, 35))):
        inputs = calls.inputs_for(np.diff(OFFSETS).tolist(), dtype, sizes, padding=3)
        with forced_schedule(3, 0):
            call(mamba3, calls.of_forward(inputs))
            call(mamba3_backward, inputs)
        call(mamba3_step, mamba3_step_inputs(dtype, sizes, np.array([3, -1, 0])))


FAMILIES = (
    mamba3_scans,
    documents,
    mixers,
    convolving_scans,
    layer_steps,
    residual_norms,
    hopper_forward,
    hopper_backward,
    mixed_heads,
    serving,
    pools,
    portable,
    chunked_and_repack,
    step_and_cumsum,
    segments,
)
