"""Every `ssdnumba::` operator under torch's own checks, with the arguments that public calls give it."""

import functools
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import ssdnumba
from ssdnumba_adapters import torch as adapter
from ssdnumba_adapters.torch.schemas import SCHEMAS
from tests.every_call import SIZES, call_of
from tests.harness import both_devices
from tests.torch_inputs import device_of

NAMES = [schema.partition("(")[0] for schema in SCHEMAS]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {name: [] for name in NAMES}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "ssdnumba":
            self.calls[operator._opname].append(tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments))
        return operator(*arguments, **keywords or {})


def train(function, arguments):
    leaves = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)
    results = function(**leaves)
    (results[0] if isinstance(results, tuple) else results).sum().backward()


def make_every_call(device):
    seq_idx = (torch.arange(SIZES["seqlen"], device=device) // 30).expand(SIZES["batch"], -1)
    for name in ("ssd", "conv1d", "rmsnorm", "add_rmsnorm", "mixer"):
        function, arguments = getattr(adapter, name), call_of(getattr(ssdnumba, name), device)
        parameters = inspect.signature(function).parameters
        train(function, arguments)
        if "seq_idx" in parameters:
            train(function, arguments | {"seq_idx": seq_idx, "return_final_state": False})
        if "log_decay" in parameters:
            train(function, arguments | {"log_decay": -arguments["dt"].abs()})
        if "save_states" in parameters:  # long enough to save some, and without the gate that would prevent it
            longer = tree_map_only(torch.Tensor, lambda t: torch.cat([t, t], 1) if t.ndim > 2 else t, arguments)
            train(function, {key: value for key, value in longer.items() if key != "z"} | {"save_states": True})
        if "save_rounded" in parameters:
            train(function, arguments | {"residual": arguments["residual"].float(), "save_rounded": True})
        y = function(**arguments)
        function(**arguments, out=y[0] if isinstance(y, tuple) else y)
    for name in ("ssd_step", "conv1d_step", "mixer_step", "ssd_flush", "mixer_flush", "mamba3_step"):
        getattr(adapter, name)(**call_of(getattr(ssdnumba, name), device))
    arguments = call_of(ssdnumba.mamba3, device)
    train(adapter.mamba3, arguments | {"return_final_state": False})
    train(adapter.mamba3, arguments | {"initial_state": adapter.mamba3(**arguments)[1]})
    step = call_of(ssdnumba.ssd_step, device)
    adapter.ssd_step(**step, log_decay=-step["dt"].abs())
    weights, rows = call_of(ssdnumba.mixer, device), torch.tensor([2, 0], device=device)
    zxbcdt, pool = weights.pop("zxbcdt"), adapter.MixerPool(3, **weights, max_tokens=2)
    pool.prefill(zxbcdt, rows), pool.step(zxbcdt[:, :2], rows), pool.accept(rows, rows)
    scan = call_of(ssdnumba.ssd, device)
    row = tree_map_only(torch.Tensor, lambda t: t[:1] if t.ndim > 1 else t, scan)
    train(adapter.ssd_snapshots, row | {"snapshot_offsets": torch.tensor([0, 30, 70], device=device)})
    adapter.state_gradient(scan | {"dy": scan["x"]})
    torch.ops.ssdnumba.ssd_states(*adapter.state_gradient.in_order(scan)[1:])


@functools.cache
def recorded_calls(device):
    with Recorder() as recorder:
        make_every_call(device)
    return recorder.calls


@both_devices
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(backend, name):
    calls = recorded_calls(device_of(backend))
    is_differentiable = f"{name}_gradients" in calls
    assert calls[name]
    # Eager autograd gives a broadcast dy, which the norm sums in another order. The mixer then rounds those sums.
    tolerance = {"rtol": 2**-6, "atol": 2**-7} if name in ("mixer", "mixer_saving") and backend != "cpu" else {}
    for arguments in calls[name]:
        arguments = tree_map_only(
            torch.Tensor, lambda t: t.clone().requires_grad_(is_differentiable and t.is_floating_point()), arguments
        )
        results = torch.library.opcheck(getattr(torch.ops.ssdnumba, name), arguments, **tolerance)
        assert set(results.values()) == {"SUCCESS"}
