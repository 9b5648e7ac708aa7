"""Streams, graphs and threads, for each public function."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ssdnumba.plan.catalogue import OPERATIONS
from ssdnumba.runtime import call, loader
from tests.every_call import call_of, results_of
from tests.harness import both_devices
from tests.torch_inputs import assert_equal, device_of, in_green_context

pytestmark = pytest.mark.parametrize("function", OPERATIONS, ids=lambda function: function.__name__)


def blank_call(function):
    """With zeros, and a function that puts the true values there."""
    true = call_of(function, "cuda")
    blank = tree_map_only(torch.Tensor, torch.zeros_like, true)
    pairs = [pair for pair in zip(tree_leaves(blank), tree_leaves(true), strict=True) if torch.is_tensor(pair[0])]
    return blank, lambda: [tensor.copy_(values) for tensor, values in pairs]


@pytest.mark.gpu
def test_a_side_stream_with_a_slow_producer(function):
    expected, (arguments, fill) = results_of(function, call_of(function, "cuda")), blank_call(function)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        fill()
    found = results_of(function, arguments | {"stream": side})
    side.synchronize()
    assert_equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_first_call", [False, True])
def test_a_green_context_with_a_slow_producer(function, is_first_call):
    expected, (arguments, fill) = results_of(function, call_of(function, "cuda")), blank_call(function)
    if is_first_call:
        call.forget_plans()
        loader.loaded.clear()
    with in_green_context():
        torch.cuda._sleep(50_000_000)
        fill()
        found = results_of(function, arguments)
    assert_equal(found, expected)
    assert_equal(results_of(function, call_of(function, "cuda")), expected)


@pytest.mark.gpu
def test_a_first_call_during_capture(function):
    (arguments, fill), graph = blank_call(function), torch.cuda.CUDAGraph()
    call.forget_plans()
    loader.loaded.clear()
    with torch.cuda.graph(graph):
        found = results_of(function, arguments)
    fill()
    graph.replay()
    assert_equal(found, results_of(function, call_of(function, "cuda")))


@both_devices
def test_a_first_call_from_a_new_thread(backend, function):
    arguments, again = (call_of(function, device_of(backend)) for _ in range(2))
    call.forget_plans()
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(results_of, function, arguments).result(), results_of(function, again))
