"""Plans for GPUs, made without one."""

import pytest

from ssdnumba import ArgumentError
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from ssdnumba.kernels.variants import Repack
from ssdnumba.layout import Layout, dense_strides
from ssdnumba.plan.forward import plan_chunked, plan_forward
from ssdnumba.plan.variants import variants_for
from ssdnumba.problem import Options
from ssdnumba.runtime.driver import Gpu
from tests.torch_inputs import SCHEDULES

H100, A100 = Gpu("H100", (9, 0), 132), Gpu("A100", (8, 0), 108)


def layout(*shape, dtype=BFLOAT16, strides=None, misalignment=0):
    return Layout(shape, strides or dense_strides(shape), dtype, 0, misalignment, True)


def layouts(batch=2, seqlen=1000, nheads=8, ngroups=1, headdim=64, dstate=128, dtype=BFLOAT16, row=None, line=None):
    """`row` makes them slices of one projection, and `line` makes them time-fastest."""

    def tiled(heads, width):
        strides = None
        if row:
            strides = seqlen * row, row, width, 1
        if line:
            strides = heads * width * line, 1, width * line, line
        return layout(batch, seqlen, heads, width, dtype=dtype, strides=strides)

    shared = tiled(ngroups, dstate)
    return {
        "x": tiled(nheads, headdim),
        "dt": layout(batch, seqlen, nheads),
        "A": layout(nheads),
        "B": shared,
        "C": shared,
    }


def copies(plan):
    return [step.purpose.split()[2] for step in plan.steps if isinstance(getattr(step, "kernel", None), Repack)]


@pytest.mark.parametrize(
    ("tensors", "gpu", "backend", "reason"),
    [
        (layouts(), H100, "hopper", "bfloat16"),
        (layouts(dtype=FLOAT16, headdim=80, dstate=256), H100, "hopper", "float16"),
        (layouts(dtype=FLOAT32), H100, "portable", "float32"),
        (layouts(headdim=20), H100, "portable", "headdim 20"),
        (layouts(dstate=264), H100, "portable", "dstate 264"),
        (layouts() | {"B": layouts(dtype=FLOAT32)["B"]}, H100, "portable", "another dtype"),
        (layouts(), A100, "portable", "capability 8.0"),
    ],
)
def test_the_backend_and_why(tensors, gpu, backend, reason):
    plan = plan_forward(tensors, Options(), gpu)
    assert plan.backend == backend
    assert reason in str(plan)
    assert f"{plan.kernels[-1].shared_bytes} B shared" in str(plan)


@pytest.mark.parametrize(
    ("tensors", "copied"),
    [
        (layouts(), []),
        (layouts(row=1288), []),
        (layouts(line=1000), []),
        (layouts(row=1289), ["x", "B", "C"]),
        (layouts(seqlen=1001, line=1001), ["x", "B", "C"]),
        (layouts(line=1000) | {"C": layouts()["C"]}, ["C"]),
        (layouts() | {"x": layout(2, 1000, 8, 64, misalignment=8)}, ["x"]),
        (layouts() | {"out": layouts(row=1289)["x"]}, ["y"]),
        (layouts(batch=1, line=1000) | {"cu_seqlens": layout(3, dtype=INT32)}, ["x", "B", "C"]),
    ],
)
def test_only_what_tma_cannot_read_is_copied(tensors, copied):
    assert copies(plan_forward(tensors, Options(), H100)) == copied


def test_the_chunked_layout_needs_no_copy():
    wide, shared, step = layout(3, 4, 64, 8, 128), layout(3, 2, 128, 8, 128), layout(3, 4, 8, 128)
    plan = plan_chunked(
        {"x": wide, "delta": step, "delta_a": step, "B": shared, "C": shared, "z": wide}, Options(), H100
    )
    assert not copies(plan)
    assert set(plan.kernels) <= set(variants_for(BFLOAT16, 64, 128, H100.capability, chunked=True))


@pytest.mark.parametrize("dstate", [64, 128, 256])
def test_workspace_is_bounded_and_precompile_knows_every_kernel(dstate):
    known = set(variants_for(BFLOAT16, 64, dstate, H100.capability))
    for batch in (1, 3, 32):
        for seqlen in (1, 700, 2**17):
            for nheads in (1, 8, 24, 80, 256):
                state = {"initial_state": layout(batch, nheads, 64, dstate, dtype=FLOAT32)}
                plan = plan_forward(layouts(batch, seqlen, nheads, dstate=dstate) | state, Options(), H100)
                assert plan.workspace_bytes <= 32 << 20
                assert set(plan.kernels) <= known


def test_scratch_does_not_grow_with_the_number_of_sequences():
    few, many = (
        plan_forward(layouts(1, 2**16) | {"cu_seqlens": layout(count, dtype=INT32)}, Options(final_state=False), H100)
        for count in (5, 50_000)
    )
    assert many.workspace_bytes <= few.workspace_bytes
    assert list(many.results) == ["out"]


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("tensors", [layouts(1, 2**31), layouts(2**24, 64, 256)], ids=["tokens", "tiles"])
def test_sizes_past_32_bits_are_refused_with_the_limit(tensors, backend):
    with pytest.raises(ArgumentError, match="at most 2,147,479,552"):
        plan_forward(tensors, Options(backend), H100)


@pytest.mark.parametrize(("backend", "gpu", "message"), [("hopper", A100, "capability 8.0"), ("cpu", H100, "on a GPU")])
def test_a_named_backend_never_falls_back(backend, gpu, message):
    with pytest.raises(ArgumentError, match=message):
        plan_forward(layouts(), Options(backend), gpu)


@pytest.mark.parametrize(
    ("kind", "words"), [("whole", "whole"), ("relay", "relayed"), ("replay", "recomputed"), ("summaries", "summaries")]
)
def test_the_sizes_of_the_gpu_tests_take_the_schedules_that_they_name(kind, words):
    assert words in plan_forward(layouts(*SCHEDULES[kind]), Options(), H100).steps[-1].purpose
