"""Calls whose offsets and indices on the GPU are out of range, in buffers of their exact sizes. For memcheck."""

import contextlib
import itertools

import numpy as np

from ssdnumba import (
    mamba3,
    mamba3_backward,
    mamba3_step,
    mixer,
    mixer_backward,
    mixer_flush,
    mixer_step,
    ssd,
    ssd_backward,
    step_buffer,
)
from ssdnumba.cli.devices import to_gpu
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.samples import mixer_inputs
from tests.harness import convolving, forced_schedule
from tests.ops.mamba3 import calls
from tests.ops.scan.hard_inputs import sample
from tests.stress.families import launch, mamba3_step_inputs

WILD_OFFSETS = [0, 150, 90, 200, 2**31 - 1], [7, -5, 2**40, 3, -(2**40)], [900, 800, 700, 201, 0]
WILD_ROWS = np.array([4, 2**33, -(2**31), 77])


def wild_offsets():
    scan, layer = sample(200, nseqs=4, nheads=8), mixer_inputs(1, 200, 8, 64, 1, 128, BFLOAT16)
    rotating = calls.inputs_for([50] * 4, BFLOAT16, (2, 64, 1, 128, 32))
    layer |= {"initial_state": scan["initial_state"], "initial_conv_state": np.ones((4, 768, 3), BFLOAT16)}
    pools = {"final_state": scan["initial_state"], "state_indices": WILD_ROWS, "initial_state_indices": WILD_ROWS[::-1]}
    pools |= {"checkpoint_offsets": np.array([2**40, 5, -3, 199]), "checkpoint_indices": np.array([0, 2**31, 1, 2])}
    for offsets, backend in itertools.product(WILD_OFFSETS, ("hopper", "portable")):
        packed = {"cu_seqlens": np.array(offsets)}
        with forced_schedule(20, lambda c: c.has_cuts):
            launch(ssd, scan | packed | pools, backend=backend)
        launch(ssd_backward, scan | packed | {"dy": scan["x"]}, backend=backend)
        launch(mamba3, calls.of_forward(rotating) | packed, backend=backend)
        launch(mamba3_backward, rotating | packed, backend=backend)
        with convolving(on_chip=True) if backend == "hopper" else contextlib.nullcontext():
            options = {"headdim": 64, "backend": backend}
            launch(mixer, layer | packed | pools | {"final_conv_state": layer["initial_conv_state"]}, **options)
            launch(mixer_backward, layer | packed | {"dy": layer["zxbcdt"][..., :512]}, **options)


def wild_indices():
    layer, rows = mixer_inputs(4, 3, 8, 64, 1, 128, BFLOAT16), {"state_indices": WILD_ROWS}
    states = {"conv_state": np.ones((4, 768, 3), BFLOAT16), "state": np.ones((4, 8, 64, 128), FLOAT32)}
    for dtype in (BFLOAT16, FLOAT32):  # one launch, and three
        token = {"zxbcdt": layer["zxbcdt"][:, 0].astype(dtype)}
        launch(mixer_step, layer | token | states | rows, headdim=64)
    buffer = step_buffer(to_gpu(states["state"]), 1, BFLOAT16, 3)
    for indices in (np.arange(4), np.arange(4), WILD_ROWS):
        drafts = {"state_indices": indices, "accepted": WILD_ROWS}
        launch(mixer_step, layer | states | drafts, headdim=64, buffer=buffer)
    launch(mixer_flush, states | drafts | {"A": layer["A"]}, buffer=buffer)
    launch(mamba3_step, mamba3_step_inputs(BFLOAT16, (2, 64, 1, 128, 32), WILD_ROWS))
    labels = {"seq_idx": np.random.default_rng(0).choice([-(2**62), -1, 0, 2**40], (4, 3))}
    launch(mixer, layer | labels, headdim=64)
    launch(mixer_backward, layer | labels | {"dy": layer["zxbcdt"][..., :512]}, headdim=64)


WILD = wild_offsets, wild_indices
