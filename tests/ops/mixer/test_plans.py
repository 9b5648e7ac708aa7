"""The mixer's plans for GPUs, made without one."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD, MIXER_STEP
from ssdnumba.ops.scan.kernels.config import Combine
from ssdnumba.plan.catalogue import kernels_of
from tests.ops.scan.test_plans import A100, H100, layout, precompiled

SIZES = [(BFLOAT16, 64, 128), (FLOAT16, 80, 64), (FLOAT32, 20, 16), (BFLOAT16, 32, 128)]


def layouts(batch=8, seqlen=4096, nheads=32, headdim=64, dstate=128, dtype=BFLOAT16, gap=0, normalises=True, width=4):
    inner = nheads * headdim
    channels = inner + 2 * dstate
    row = inner + channels + nheads
    tensors = {
        "zxbcdt": layout(batch, seqlen, row, dtype=dtype, strides=(seqlen * (row + gap), row + gap, 1)),
        "conv_weight": layout(channels, width, dtype=dtype),
        "A": layout(nheads, dtype=FLOAT32),
    }
    return tensors | ({"norm_weight": layout(inner, dtype=dtype)} if normalises else {})


def plan(operation, tensors, **options):
    return operation.plan(tensors, operation.spec.read_options({"headdim": 64} | options), H100)


@settings(max_examples=300)
@example(sizes=SIZES[0], gpu=A100, batch=1, seqlen=1, nheads=2, marks=None, normalises=True, gap=0)
@given(
    sizes=st.sampled_from(SIZES),
    gpu=st.sampled_from([H100, A100]),
    batch=st.integers(0, 9),
    seqlen=st.one_of(st.integers(0, 70), st.integers(0, 70_000)),
    nheads=st.integers(1, 70),
    marks=st.sampled_from([None, "cu_seqlens", "seq_idx", "mask"]),
    normalises=st.booleans(),
    gap=st.integers(0, 1),
)
def test_precompile_misses_no_kernel(sizes, gpu, batch, seqlen, nheads, marks, normalises, gap):
    (dtype, headdim, dstate), batch = sizes, 1 if marks == "cu_seqlens" else batch
    inner = nheads * headdim
    tensors = layouts(batch, seqlen, nheads, headdim, dstate, dtype, gap, normalises)
    markers = {
        "cu_seqlens": layout(20, dtype=INT32),
        "seq_idx": layout(batch, seqlen, dtype=INT64),
        "mask": layout(batch, seqlen, dtype=dtype),
    }
    tensors |= {marks: markers[marks]} if marks else {}
    options = MIXER.spec.read_options({"headdim": headdim})
    plans = (
        MIXER.plan(tensors, options, gpu),
        MIXER.saving.plan(tensors, options, gpu),
        MIXER_BACKWARD.plan(tensors | {"dy": layout(batch, seqlen, inner, dtype=dtype)}, options, gpu),
    )
    assert {kernel for plan in plans for kernel in plan.kernels} <= precompiled(*sizes, gpu.capability)


@pytest.mark.parametrize(
    ("tensors", "options", "where"),
    [
        (layouts(), {}, "inside the scan"),
        (layouts() | {"seq_idx": layout(8, 4096, dtype=INT32)}, {}, "inside the scan"),
        (layouts(1, 512), {}, "faster at these sizes"),
        (layouts(dstate=256), {}, "dstate is over 128"),
        (layouts(width=3), {}, "the width is not 4"),
        (layouts(gap=1), {}, "its strides would need a copy"),
        (layouts(normalises=False), {}, "the scan has the gate"),
        (layouts() | {"mask": layout(8, 4096)}, {}, "there is a mask"),
        (layouts(), {"activation": None}, "there is no activation"),
    ],
)
def test_explain_says_where_x_is_convolved(tensors, options, where):
    found = plan(MIXER, tensors, **options)
    assert found.reason.endswith(where)
    assert ("convolving_chunk_scan" in str(found)) == (where == "inside the scan")


def test_the_convolved_x_takes_no_workspace_in_the_forward():
    size_of_x = 8 * 4096 * 2048 * BFLOAT16.itemsize
    assert plan(MIXER, layouts()).workspace_bytes < 1.2 * size_of_x  # y, B and C


def test_saving_states_leaves_the_summaries_and_so_the_bits_of_y():
    def summaries(operation, tensors):
        found = plan(operation, tensors)
        scan = next(each for each in reversed(found.launches) if "chunk_scan" in each.kernel.name)
        return scan.purpose if Combine(starts_early=True) in found.kernels else None

    calls = [layouts(1, seqlen, nheads) for seqlen in (4096, 32768) for nheads in range(8, 129, 8)]
    assert any(plain := [summaries(MIXER, tensors) for tensors in calls])
    assert [summaries(MIXER.saving, tensors) for tensors in calls] == plain


def test_the_kernels_like_one_plan_serve_either_way():
    short, long = (plan(MIXER, layouts(1, seqlen, 128)) for seqlen in (5, 16384))
    assert short.reason != long.reason
    assert set(long.kernels) <= set(kernels_of([short]))
    assert set(short.kernels) <= set(kernels_of([long]))


@pytest.mark.parametrize(
    ("batch", "state_dtype", "launches"), [(64, FLOAT32, 1), (256, FLOAT32, 3), (16, BFLOAT16, 1), (64, BFLOAT16, 3)]
)
def test_a_step_is_one_launch_until_its_states_are_large(batch, state_dtype, launches):
    tensors = layouts(batch, 1) | {"conv_state": layout(batch, 2304, 3, dtype=BFLOAT16)}
    tensors["state"] = layout(batch, 32, 64, 128, dtype=state_dtype)
    assert len(plan(MIXER_STEP, tensors).launches) == launches
