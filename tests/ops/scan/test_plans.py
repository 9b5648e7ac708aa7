"""Plans for GPUs, made without one."""

import functools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba import ArgumentError
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from ssdnumba.layout import Layout, dense_strides
from ssdnumba.ops.scan.kernels.arguments import RESUME
from ssdnumba.ops.scan.kernels.config import Combine
from ssdnumba.ops.scan.plan import SSD, SSD_BACKWARD, SSD_CHUNKED, STATES
from ssdnumba.ops.scan.spec import ForwardOptions
from ssdnumba.plan.catalogue import Model, kernels_for, kernels_of
from ssdnumba.plan.kernels.config import Repack
from ssdnumba.runtime.driver import Gpu
from tests.harness import forced_schedule
from tests.torch_inputs import SCHEDULES

H100, A100 = Gpu("H100", (9, 0), 132), Gpu("A100", (8, 0), 108)
H200, H100_PCIE = Gpu("H200", (9, 0), 132, memory_rate=4.8e6), Gpu("H100 PCIe", (9, 0), 114, memory_rate=2e6)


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
    return [
        launch.purpose.split()[2] for launch in plan.launches if isinstance(getattr(launch, "kernel", None), Repack)
    ]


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
    plan = SSD.plan(tensors, ForwardOptions(), gpu)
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
    assert copies(SSD.plan(tensors, ForwardOptions(), H100)) == copied


def test_the_chunked_layout_needs_no_copy():
    wide, shared, delta = layout(3, 4, 64, 8, 128), layout(3, 2, 128, 8, 128), layout(3, 4, 8, 128)
    plan = SSD_CHUNKED.plan(
        {"x": wide, "delta": delta, "delta_a": delta, "B": shared, "C": shared, "z": wide}, ForwardOptions(), H100
    )
    assert not copies(plan)
    assert set(plan.kernels) <= set(kernels_for(Model(BFLOAT16, 64, 128, chunked=True), H100.capability))


@pytest.mark.parametrize("dstate", [64, 128, 256])
def test_workspace_is_bounded_and_precompile_knows_every_kernel(dstate):
    known = set(kernels_for(Model(BFLOAT16, 64, dstate), H100.capability))
    for batch in (1, 3, 32):
        for seqlen in (1, 700, 2**17):
            for nheads in (1, 8, 24, 80, 256):
                state = {"initial_state": layout(batch, nheads, 64, dstate, dtype=FLOAT32)}
                plan = SSD.plan(layouts(batch, seqlen, nheads, dstate=dstate) | state, ForwardOptions(), H100)
                assert plan.workspace_bytes <= 32 << 20
                assert set(plan.kernels) <= known


@functools.cache
def precompiled(dtype, headdim, dstate, capability, width=4):
    return set(kernels_for(Model(dtype, headdim, dstate, backward=True, width=width), capability))


@pytest.mark.parametrize(("dtype", "dstate"), [(BFLOAT16, 128), (BFLOAT16, 512), (FLOAT32, 16), (FLOAT32, 128)])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_precompile_has_the_kernels_that_cuts_need(dtype, dstate, capability):
    names = {kernel.name for kernel in kernels_for(Model(dtype, 64, dstate), capability)}
    assert {"clear_counters", "combine", "list_sequences"} <= names


def pool_with_checkpoints(tensors):
    rows = layout(tensors["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in tensors else tensors["x"].shape[0], dtype=INT32)
    pool = layout(9, *tensors["x"].shape[2:], tensors["B"].shape[3])
    return {"final_state": pool} | dict.fromkeys(("state_indices", "checkpoint_offsets", "checkpoint_indices"), rows)


@settings(max_examples=400)
@given(data=st.data())
def test_no_length_batch_packing_or_layout_needs_a_kernel_that_precompile_misses(data):
    draw, counts = data.draw, st.one_of(st.integers(0, 130), st.integers(0, 70_000))
    dtype, headdim, dstate = draw(
        st.sampled_from(
            [
                (BFLOAT16, 64, 128),
                (FLOAT16, 80, 64),
                (BFLOAT16, 128, 256),
                (FLOAT32, 20, 16),
                (BFLOAT16, 32, 128),
                (BFLOAT16, 16, 256),
            ]
        )
    )
    gpu, packed, seqlen, ngroups = (
        draw(st.sampled_from([H100, A100, H200, H100_PCIE])),
        draw(st.booleans()),
        draw(counts),
        draw(st.integers(1, 2)),
    )
    strides = draw(st.sampled_from([{}, {"row": 100_001}, {"line": seqlen + -seqlen % 8}]))
    tensors = layouts(
        1 if packed else draw(st.integers(0, 70)),
        seqlen,
        ngroups * draw(st.integers(1, 70)),
        ngroups,
        headdim,
        dstate,
        dtype,
        **strides,
    )
    tensors |= {"cu_seqlens": layout(draw(st.integers(1, 500)), dtype=INT32)} if packed else {}
    tensors |= {"z": tensors["x"]} if draw(st.booleans()) else {}
    may_mark = not packed and math.prod(tensors["dt"].shape) <= 10**8  # the documented limit
    documents = {"seq_idx": layout(*tensors["x"].shape[:2], dtype=INT32)} if may_mark and draw(st.booleans()) else {}
    without_documents, tensors = tensors, tensors | documents
    options = ForwardOptions(batch_invariant=draw(st.booleans()))
    plans = (
        SSD.plan(tensors, options, gpu),
        SSD.saving.plan(tensors, options, gpu),
        SSD.plan(tensors | pool_with_checkpoints(tensors), options, gpu),
        STATES.plan({n: t for n, t in without_documents.items() if n != "z"}, options, gpu),
        SSD_BACKWARD.plan(tensors | {"dy": tensors["x"]}, options, gpu),
    )
    assert {kernel for plan in plans for kernel in plan.kernels} <= precompiled(dtype, headdim, dstate, gpu.capability)


def test_each_sequence_adds_only_its_entry_in_the_table_to_the_scratch():
    tensors, options = layouts(1, 2**16), ForwardOptions(return_final_state=False)
    with forced_schedule(132, lambda c: (c.blocks, c.bundling.head_tiles, c.handover) == (132, 2, RESUME)):
        few, many = (SSD.plan(tensors | {"cu_seqlens": layout(n, dtype=INT32)}, options, H100) for n in (5, 50_000))
    assert many.workspace_bytes <= few.workspace_bytes + 32 * 50_000
    assert list(many.results) == ["out"]


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("tensors", [layouts(1, 2**31), layouts(2**24, 64, 256)], ids=["tokens", "chunks"])
def test_sizes_past_32_bits_are_refused_with_the_limit(tensors, backend):
    with pytest.raises(ArgumentError, match="at most 2,147,479,552"):
        SSD.plan(tensors, ForwardOptions(backend=backend), H100)


@pytest.mark.parametrize(("backend", "gpu", "message"), [("hopper", A100, "capability 8.0"), ("cpu", H100, "on a GPU")])
def test_a_named_backend_never_falls_back(backend, gpu, message):
    with pytest.raises(ArgumentError, match=message):
        SSD.plan(layouts(), ForwardOptions(backend=backend), gpu)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("whole", "whole"), ("stream-K", "handed on"), ("replay", "recomputed"), ("summaries", "summaries")],
)
def test_the_sizes_of_the_gpu_tests_take_the_schedules_that_they_name(kind, words):
    assert words in SSD.plan(layouts(*SCHEDULES[kind]), ForwardOptions(), H100).launches[-1].purpose


@pytest.mark.parametrize(("headdim", "nheads"), [(80, 16), (32, 64), (16, 128)])
def test_head_tiles_are_full_whatever_the_head_size(headdim, nheads):
    launch = SSD.plan(layouts(32, 4096, nheads, headdim=headdim), ForwardOptions(), H100).launches[-1]
    assert launch.arguments.schedule.bundles * launch.kernel.head_tiles * 64 == nheads * headdim


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_the_portable_backend_spreads_one_sequence_over_the_gpu(dtype):
    plan = SSD.plan(layouts(1, 32768, 24, dtype=dtype), ForwardOptions(), A100)
    assert plan.launches[-1].blocks >= 2 * A100.multiprocessors


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_saved_states_spare_the_backward_a_scan(gpu):
    tensors, options = layouts(33, 1024, 8) | {"dy": layouts(33, 1024, 8)["x"]}, ForwardOptions()
    shape, dtype = SSD.saving.plan(layouts(33, 1024, 8), options, gpu).results["saved_states"]
    plain = SSD_BACKWARD.plan(tensors, options, gpu)
    short = SSD.saving.backward.plan(tensors | {"saved_states": layout(*shape, dtype=dtype)}, options, gpu)
    assert short.kernels == plain.kernels[1:]
    with pytest.raises(ArgumentError, match="saved_states is not the forward's"):
        SSD.saving.backward.plan(tensors | {"saved_states": layout(3, *shape[1:], dtype=dtype)}, options, gpu)


def test_states_cross_no_cut_where_memory_would_set_the_time_anyway():
    tensors = layouts(4, 4096, 80) | {"dy": layouts(4, 4096, 80)["x"]}

    def first_pass(gpu):
        launches = SSD_BACKWARD.plan(tensors, ForwardOptions(), gpu).launches
        return next(launch.purpose for launch in launches if launch.kernel.name == "chunk_scan")

    assert "whole sequences" in first_pass(H100)
    assert "handed on" in first_pass(H200)


@pytest.mark.parametrize("gpu", [H100, H200, H100_PCIE], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("packing", [{}, {"cu_seqlens": layout(5, dtype=INT32)}], ids=["batch", "packed"])
def test_saving_states_leaves_the_summaries_and_so_the_bits_of_y(gpu, packing):
    def summaries(operation, tensors):
        plan = operation.plan(tensors, ForwardOptions(), gpu)
        return plan.launches[-1].arguments.schedule if Combine(starts_early=True) in plan.kernels else None

    calls = [layouts(1, seqlen, nheads) | packing for seqlen in (4096, 32768) for nheads in range(8, 129, 8)]
    plain = [summaries(SSD, tensors) for tensors in calls]
    assert any(plain)
    assert not all(plain)
    assert [summaries(SSD.saving, tensors) for tensors in calls] == plain


@settings(max_examples=200)
@given(st.sampled_from([H100, A100]), st.sampled_from([(80, 64), (6, 64), (128, 80)]), st.data())
def test_the_kernels_like_one_plan_serve_any_length_and_number_of_sequences(gpu, heads, data):
    def plan(seqlen, nseqs):
        tensors = layouts(1, seqlen, heads[0], headdim=heads[1]) | {"cu_seqlens": layout(nseqs + 1, dtype=INT32)}
        return SSD.plan(tensors | pool_with_checkpoints(tensors), ForwardOptions(), gpu)

    sizes = st.tuples(st.integers(1, 130) | st.integers(1, 300_000), st.integers(1, 9) | st.integers(1, 300))
    known, other = plan(*data.draw(sizes)), plan(*data.draw(sizes))
    assert set(other.kernels) <= set(kernels_of([known]))
    assert len(kernels_of([known])) <= 7
