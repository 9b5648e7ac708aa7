"""Long runs. They read the whole GPU's free memory, so nothing else may use it meanwhile."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.cases import Case
from ssdnumba import explain, mixer, mixer_backward, mixer_step, precompile, ssd, ssd_backward
from ssdnumba.runtime import call, loader
from tests.torch_inputs import SCHEDULES, keep_gpu_busy, torch_inputs

pytestmark = pytest.mark.hopper

HOST_SLACK = 1 << 20  # the allocators' own noise. A leak of 11 bytes in each of 100,000 calls is past it


def memory():
    """Bytes in use on the host, and on the GPU."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), total - free


def assert_repeats(function, count):
    expected, differences = function(), torch.zeros((), device="cuda")

    def repeat(times):
        for _ in range(times):
            keep_gpu_busy()
            for got, want in zip(function(), expected, strict=True):
                if want is not None:
                    differences.add_((got != want).any())
        return memory()

    host, device = repeat(count // 2)  # until the allocators and the driver's queues are full
    host_after, device_after = repeat(count)
    assert differences.item() == 0
    assert host_after <= host + HOST_SLACK
    assert device_after <= device


@pytest.mark.parametrize("kind", ["stream-K", "summaries"])
def test_a_hundred_thousand_split_forwards(kind):
    inputs = torch_inputs("hopper", *SCHEDULES[kind])
    assert "at the cuts" in str(explain(**inputs))
    assert_repeats(lambda: ssd(**inputs, dt_softplus=True), 100_000)


def test_a_hundred_thousand_mixers_that_convolve_x_in_the_scan():
    inputs = Case("test", 4, 2048, 32).mixer_inputs(0) | {"headdim": 64}
    assert "x is convolved inside the scan" in explain(mixer, **inputs).reason
    assert_repeats(lambda: mixer(**inputs), 100_000)


def test_a_hundred_thousand_steps_in_one_launch():
    inputs = Case("test", 4, 9, 80).mixer_inputs(0) | {"headdim": 64}
    token, before = inputs | {"zxbcdt": inputs["zxbcdt"][:, 0]}, mixer(**inputs)[1:]
    assert len(explain(mixer_step, *before, **token).launches) == 1

    def step():
        states = [state.clone() for state in before]
        return mixer_step(*states, **token), *states

    assert_repeats(step, 100_000)


@pytest.mark.parametrize("kind", ["stream-K", "summaries"])
def test_a_thousand_backwards(kind):
    inputs = torch_inputs("hopper", *SCHEDULES[kind])
    assert_repeats(lambda: ssd_backward(inputs["z"], **inputs, dt_softplus=True), 1_000)


def test_ten_thousand_backwards_of_the_mixer():
    inputs = Case("test", *SCHEDULES["stream-K"]).mixer_inputs(0, torch.bfloat16, "cuda")
    dy = torch.randn_like(mixer(**inputs, headdim=64)[0])
    assert_repeats(lambda: mixer_backward(dy, **inputs, headdim=64), 10_000)


def test_two_thousand_lengths_load_no_kernel_and_the_plans_stay_bounded():
    inputs = torch_inputs("hopper", 1, 8100, 24)

    def scan(lengths):
        for length in lengths:
            ssd(**{name: tensor[:, :length] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()})

    precompile()
    with mock.patch.object(loader, "cubins_for", side_effect=AssertionError("a new kernel")):
        scan(range(2, 8002, 4))
    assert call._prepare.cache_info().currsize == call.CACHED_PLANS
