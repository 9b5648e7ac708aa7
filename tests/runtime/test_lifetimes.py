"""Memory outlives the kernels that use it, and is freed after them."""

import time
import weakref

import numpy as np
import pytest
import torch

import ssdnumba
from ssdnumba_adapters import torch as adapter
from tests.torch_inputs import SCHEDULES, assert_equal, token_of, torch_inputs

pytestmark = pytest.mark.hopper


def hold_up(handle):
    with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
        torch.cuda._sleep(300_000_000)


@pytest.mark.parametrize("module", [ssdnumba, adapter])
@pytest.mark.parametrize("kind", ["scan", "out", "step"])
def test_a_torch_temporary_on_a_busy_side_stream(module, kind):
    inputs, side = torch_inputs("hopper", 1, 4096, 4), torch.cuda.Stream()
    state, out = torch.zeros(2, 1, 4, 64, 128, device="cuda"), torch.empty_like(inputs["x"])

    def call(index):
        tensors = inputs | {"x": inputs["x"].clone()}
        if kind == "step":
            return module.ssd_step(state[index], **token_of(tensors), stream=side)
        return module.ssd(**tensors, stream=side, out=out if kind == "out" and index else None)[0]

    want = call(0)
    torch.full_like(inputs["x"], 0), torch.cuda.synchronize()
    hold_up(side.cuda_stream)
    got = call(1)
    [torch.full_like(inputs["x"], torch.nan) for _ in range(4)], torch.cuda.synchronize()
    assert torch.equal(got, want)


def test_a_cupy_temporary_on_a_busy_side_stream():
    cupy = pytest.importorskip("cupy")
    side, a = cupy.cuda.Stream(non_blocking=True), cupy.ones(4096, "float32")
    ssdnumba.cumsum(a + 0, stream=side), side.synchronize()
    hold_up(side.ptr)
    sums = ssdnumba.cumsum(a + 0, stream=side)
    [a + 1 for _ in range(4)], side.synchronize()
    np.testing.assert_array_equal(sums.get(), np.arange(1, 4097))


def test_a_jax_temporary_lives_as_long_as_it_must_and_no_longer():
    jax = pytest.importorskip("jax")
    a, in_use = jax.numpy.ones(2**20), lambda: jax.devices()[0].memory_stats()["bytes_in_use"]
    ssdnumba.cumsum(a * 1).block_until_ready(), (a * 2).block_until_ready(), time.sleep(0.2)
    before = in_use()
    hold_up(0)
    sums = ssdnumba.cumsum(a * 1)
    [a * 2 for _ in range(4)]
    np.testing.assert_array_equal(sums, np.arange(1, 2**20 + 1))
    time.sleep(0.5)
    assert in_use() == before


def test_a_numba_temporary():
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda names it on import
    a = pytest.importorskip("numba.cuda").to_device(np.ones(100, np.float32))
    ssdnumba.cumsum(a), torch.cuda.synchronize(), time.sleep(0.2)
    hold_up(0)
    sums, alive = ssdnumba.cumsum(a), weakref.ref(a)
    del a
    assert alive()
    assert torch.from_dlpack(sums).tolist() == list(range(1, 101))
    time.sleep(0.5)
    assert not alive()


def test_a_cupy_graph_keeps_its_workspace():
    cupy = pytest.importorskip("cupy")
    tensors = torch_inputs("hopper", *SCHEDULES["summaries"], dtype=torch.float16)
    inputs, want = {name: cupy.from_dlpack(tensor) for name, tensor in tensors.items()}, ssdnumba.ssd(**tensors)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y, state = ssdnumba.ssd(**inputs)
        y[:] = state[:] = 0
        stream.begin_capture()
        ssdnumba.ssd(**inputs, out=y, final_state=state)
        graph = stream.end_capture()
        later = cupy.ones(ssdnumba.explain(**inputs).workspace_bytes // 4, "float32")
        graph.launch(stream), graph.launch(stream)
        assert later.size and (later == 1).all()
    assert_equal(map(torch.from_dlpack, (y, state)), want)


@pytest.mark.parametrize("pinned", [False, True])
def test_host_offsets_may_be_refilled_at_once_and_cause_no_wait(pinned):
    inputs, offsets = torch_inputs("hopper", 1, 300, 2), torch.tensor([0, 0, 300], pin_memory=pinned)
    want = [ssdnumba.ssd(**inputs, cu_seqlens=torch.tensor([0, cut, 300]).cuda())[0] for cut in range(20)]
    hold_up(0)
    got = []
    for offsets[1] in range(20):
        got.append(ssdnumba.ssd(**inputs, cu_seqlens=offsets)[0])
    assert not torch.cuda.current_stream().query()
    assert_equal(got, want)
