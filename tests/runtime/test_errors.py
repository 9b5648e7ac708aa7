"""Errors name the caller's argument, whichever function and way in."""

import inspect
import re

import pytest
import torch

import ssdnumba
from ssdnumba import ArgumentError, SSDError
from ssdnumba_adapters import torch as adapter
from tests.every_call import call_of

STEPS = ["ssd_step", "mixer_step", "ssd_flush", "mixer_flush"]
both_ways_in = pytest.mark.parametrize("module", [ssdnumba, adapter], ids=["core", "torch"])


@both_ways_in
@pytest.mark.parametrize("name", ["ssd_step", "mixer_step"])
def test_a_buffer_for_other_groups(module, name):
    arguments = call_of(getattr(ssdnumba, name), "cpu")
    with pytest.raises(ArgumentError, match=r"^buffer .*ngroups"):
        getattr(module, name)(**arguments, buffer=ssdnumba.step_buffer(arguments["state"], 2, "bfloat16"))


@both_ways_in
@pytest.mark.parametrize("name", STEPS)
def test_a_pool_of_no_rows_takes_only_padding(module, name):
    arguments = call_of(getattr(ssdnumba, name), "cpu")
    arguments |= {pool: arguments[pool][:0] for pool in ("state", "conv_state", "buffer") if pool in arguments}
    with pytest.raises(ArgumentError, match=r"^state_indices .*state has only 0 rows"):
        getattr(module, name)(**arguments, state_indices=[0, 1])
    y = getattr(module, name)(**arguments, state_indices=[-1, -1])
    assert y is None or not y.any()


@both_ways_in
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("rows", [[[0], 1], ["a", "b"], [0.5, 1], [None, 1], [2**70, 1]], ids=str)
def test_a_list_that_is_not_of_integers(module, name, rows):
    with pytest.raises(SSDError, match=r"^state_indices "):
        getattr(module, name)(**call_of(getattr(ssdnumba, name), "cpu"), state_indices=rows)


@pytest.mark.parametrize("name", ["ssd", "conv1d", "mixer"])
@pytest.mark.parametrize("argument", ["seq_idx", "cu_seqlens", "initial_state_indices"])
def test_a_ragged_list_in_training(name, argument):
    arguments = call_of(getattr(ssdnumba, name), "cpu")
    next(filter(torch.is_tensor, arguments.values())).requires_grad_()
    with pytest.raises(ArgumentError, match=rf"^{argument} is ragged"):
        getattr(adapter, name)(**arguments | {argument: [[0], 1]})


def test_advice_on_gradients_names_only_functions_that_exist():
    arguments = call_of(ssdnumba.ssd_chunked, "cpu")
    arguments["x"].requires_grad_()
    with pytest.raises(ArgumentError, match="requires a gradient") as caught:
        ssdnumba.ssd_chunked(**arguments)
    named = set(re.findall(r"\w+", str(caught.value))) & set(ssdnumba.__all__)
    assert named and all(inspect.isfunction(getattr(adapter, name)) for name in named)
