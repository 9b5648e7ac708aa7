"""The core functions on torch tensors: allocation, streams, graphs, threads and large indices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ssdnumba import ArgumentError, ArgumentTypeError, explain, reference, ssd, ssd_step
from ssdnumba.accuracy import worst_error
from ssdnumba.runtime import call, loader, torch_framework
from tests.harness import every_backend, gpu_backends
from tests.torch_inputs import SCHEDULES, assert_equal, device_of, in_green_context, keep_gpu_busy, torch_inputs


@every_backend
def test_results_are_torch_tensors_on_the_same_device(backend):
    inputs = torch_inputs(backend, 2, 130, 4)
    y, state = ssd(**inputs, dt_softplus=True, backend=backend)
    assert (y.dtype, state.dtype, y.device, state.device) == (torch.bfloat16, torch.float32, *[inputs["x"].device] * 2)
    assert y.is_contiguous()
    assert worst_error(y.double().cpu().numpy(), reference.ssd(**inputs, dt_softplus=True)[0], 2) <= 4e-3
    assert explain(**inputs, backend=backend).backend == backend
    assert ssd(**inputs, backend=backend, return_final_state=False)[1] is None


@every_backend
def test_a_tensor_that_needs_a_gradient_points_to_the_adapter(backend):
    inputs = torch_inputs(backend, 1, 10, 2)
    expected = ssd(**inputs, backend=backend)
    inputs["A"] = torch.nn.Parameter(inputs["A"])
    with pytest.raises(ArgumentError, match=r"A requires a gradient.*ssdnumba_adapters\.torch"):
        ssd(**inputs, backend=backend)
    with torch.no_grad():
        assert_equal(ssd(**inputs, backend=backend), expected)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda A: A.to(torch.complex64), "complex64"),
        (lambda A: A.to_sparse(), "dense"),
        (lambda A: A.to("meta"), "device"),
    ],
)
def test_unusable_tensors_are_refused(convert, message):
    inputs = torch_inputs("cpu", 1, 10, 2)
    with pytest.raises((ArgumentError, ArgumentTypeError), match=f"A .*{message}"):
        ssd(**inputs | {"A": convert(inputs["A"])})


@gpu_backends
@pytest.mark.parametrize("named", [False, True])
def test_a_side_stream_with_a_slow_producer(backend, named):
    inputs, side = torch_inputs(backend, 1, 500, 4), torch.cuda.Stream()
    expected, x = ssd(**inputs, backend=backend), torch.zeros_like(inputs["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.current_stream() if named else side):
        torch.cuda._sleep(100_000_000)
        x.copy_(inputs["x"])
        results = ssd(**inputs | {"x": x}, backend=backend, stream=side if named else None)
    assert not side.query()  # the call did not wait, and its work is in that stream
    side.synchronize()
    assert_equal(results, expected)


@gpu_backends
@pytest.mark.parametrize("sizes", SCHEDULES.values(), ids=SCHEDULES)
def test_a_first_call_during_capture_replays_on_new_inputs(backend, sizes):
    inputs, graph = torch_inputs(backend, *sizes), torch.cuda.CUDAGraph()
    call.forget_plans()
    loader.loaded.clear()
    with torch.cuda.graph(graph):
        results = ssd(**inputs, dt_softplus=True, backend=backend)
    for _ in range(3):
        inputs["x"].normal_()
        graph.replay()
        assert_equal(results, ssd(**inputs, dt_softplus=True, backend=backend))


@gpu_backends
def test_offsets_must_be_on_the_gpu_in_a_graph(backend):
    inputs, graph = torch_inputs(backend, 1, 900, 4), torch.cuda.CUDAGraph()
    offsets = torch.tensor([0, 100, 900], device="cuda")
    with torch.cuda.graph(graph):
        results = ssd(**inputs, cu_seqlens=offsets, backend=backend)
        with pytest.raises(ArgumentError, match="cu_seqlens is on the CPU"):
            ssd(**inputs, cu_seqlens=[0, 100, 900], backend=backend)
    offsets[1:] = torch.tensor([777, 801])
    graph.replay()
    assert_equal(results, ssd(**inputs, cu_seqlens=[0, 777, 801], backend=backend))


@every_backend
def test_four_new_threads_on_four_streams(backend):
    sizes = (1, 200, 4) if backend == "cpu" else SCHEDULES["stream-K"]
    calls = [torch_inputs(backend, *sizes, seed=seed) for seed in range(4)]
    expected = [ssd(**inputs, dt_softplus=True, backend=backend) for inputs in calls]
    streams = [None] * 4 if backend == "cpu" else [torch.cuda.Stream() for _ in calls]

    def repeat(inputs, stream):
        return [ssd(**inputs, dt_softplus=True, backend=backend, stream=stream) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(repeat, calls, streams))
    if backend != "cpu":
        torch.cuda.synchronize()
    for repeats, wanted in zip(found, expected, strict=True):
        for results in repeats:
            assert_equal(results, wanted)


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", SCHEDULES.values(), ids=SCHEDULES)
def test_the_same_bits_while_another_stream_holds_the_gpu(sizes):
    inputs = torch_inputs("hopper", *sizes)
    expected = ssd(**inputs, dt_softplus=True)
    for _ in range(30):
        keep_gpu_busy()
        assert_equal(ssd(**inputs, dt_softplus=True), expected)


@every_backend
def test_a_million_elements_between_tokens(backend):
    inputs = torch_inputs(backend, 1, 2304, 2)
    spread = torch.empty_strided(inputs["x"].shape, (0, 2**20, 64, 1), dtype=torch.bfloat16, device=device_of(backend))
    spread.copy_(inputs["x"])
    assert_equal(ssd(**inputs | {"x": spread}, backend=backend), ssd(**inputs, backend=backend))


@every_backend
def test_the_last_row_of_a_pool_past_31_bits(backend):
    inputs = torch_inputs(backend, 1, 70, 2)
    pool = torch.empty(2**17 + 1, 2, 64, 128, dtype=torch.bfloat16, device=device_of(backend))
    small = pool[-1:].normal_().clone()
    y, _ = ssd(**inputs, initial_state=pool, final_state=pool, state_indices=[2**17], backend=backend)
    assert_equal((y, pool[-1:]), ssd(**inputs, initial_state=small, final_state=small, backend=backend))
    token = {name: tensor[:, 0] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}
    assert_equal((ssd_step(pool, **token, state_indices=[2**17]), pool[-1:]), (ssd_step(small, **token), small))


@every_backend
def test_an_x_of_over_32_bits_of_elements(backend):
    """The CPU takes only the first and the last row, so the memory between them is never touched."""
    inputs, rows = torch_inputs(backend, 1, 2048, 32, dstate=8), 2**10 + 1
    del inputs["z"]
    expected = ssd(**inputs, backend=backend, batch_invariant=True)
    wide = {
        name: tensor.expand(rows, *tensor.shape[1:]) if tensor.ndim > 1 else tensor for name, tensor in inputs.items()
    }
    if backend == "cpu":
        x = torch.empty(wide["x"].shape, dtype=torch.bfloat16)[:: rows - 1].copy_(inputs["x"])
        wide = {name: tensor[:2] if tensor.ndim > 1 else tensor for name, tensor in wide.items()} | {"x": x}
    else:
        wide["x"] = wide["x"].contiguous()
    y, state = ssd(**wide, backend=backend, batch_invariant=True)
    assert_equal((y[-1:], state[-1:]), expected)


@gpu_backends
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("sizes", SCHEDULES.values(), ids=SCHEDULES)
def test_blocks_that_wait_for_each_other_fit_a_green_context(backend, sizes):
    inputs = torch_inputs(backend, *sizes) | {"dt_softplus": True, "backend": backend}
    inputs |= {"cu_seqlens": [0, 100, sizes[1]]} if sizes[0] == 1 else {}  # from the host
    expected = ssd(**inputs)
    with in_green_context():
        found = ssd(**inputs)
    assert_equal(found, expected)


def test_a_low_address_takes_no_slower_way(monkeypatch):
    """`expandable_segments` gives such addresses."""
    inputs = torch_inputs("cpu", 1, 10, 2)
    expected = ssd(**inputs)
    monkeypatch.setattr(torch_framework, "_PAST_ANY_OFFSET", 2**64)
    monkeypatch.setattr(torch_framework.Torch, "view", None)
    assert_equal(ssd(**inputs), expected)
