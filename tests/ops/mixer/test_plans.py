"""The mixer's plans for GPUs, made without one."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD
from tests.ops.scan.test_plans import A100, H100, layout, precompiled

SIZES = [(BFLOAT16, 64, 128), (FLOAT16, 80, 64), (FLOAT32, 20, 16), (BFLOAT16, 32, 128)]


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
    channels = inner + 2 * dstate
    row = inner + channels + nheads
    tensors = {
        "zxbcdt": layout(batch, seqlen, row, dtype=dtype, strides=(seqlen * (row + gap), row + gap, 1)),
        "conv_weight": layout(channels, 4, dtype=dtype),
        "A": layout(nheads, dtype=FLOAT32),
    }
    tensors |= {"norm_weight": layout(inner, dtype=dtype)} if normalises else {}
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
