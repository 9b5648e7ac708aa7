"""Real processes on loopback. Each compares its own results with one process's."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ssdnumba import PlatformError
from ssdnumba_adapters import distributed
from ssdnumba_adapters.torch import ssd
from tests.ops.scan.strategies import BY_TOKEN
from tests.torch_inputs import assert_near, leaves_of, torch_inputs

LENGTHS = {1: [[200]], 2: [[130, 70], [0, 200]], 3: [[1, 64, 135], [200, 0, 0]], 4: [[50] * 4, [37, 0, 160, 3]]}


def compare_context_parallel(rank, lengths, device, dtype, bare):
    inputs = torch_inputs(device, 2, 200, 4, dtype=dtype, ngroups=2, headdim=16, dstate=32)
    inputs |= {"A": inputs["A"] / 50, "initial_state": torch.randn(2, 4, 16, 32, device=inputs["x"].device)}
    inputs["log_decay"] = -inputs["x"][..., 0].abs() / 100
    for name in ("D", "z", "initial_state", "log_decay") if bare else ():
        del inputs[name]
    dy, shares = torch.randn_like(inputs["x"]), torch.randn(len(lengths), 2, 4, 16, 32, device=inputs["x"].device)
    whole = leaves_of({name: tensor.double().cpu() for name, tensor in inputs.items()})
    want_y, want_state = ssd(**whole, dt_softplus=True)
    torch.autograd.backward((want_y, want_state), (dy.double().cpu(), shares.sum(0).double().cpu()))

    def mine(tensor):
        return tensor.split(lengths, 1)[rank]

    def from_all(part, like):
        """Gloo gathers only equal sizes, so add up slices of zeros."""
        full = torch.zeros_like(like)
        mine(full).copy_(part.detach())
        return summed(full)

    def summed(tensor):
        dist.all_reduce(tensor := tensor.float())
        return tensor

    ours = leaves_of({name: mine(tensor) if name in BY_TOKEN else tensor for name, tensor in inputs.items()})

    def model(tensors):
        return distributed.ssd(**tensors, dt_softplus=True)

    y, state = (torch.compile(model, backend="eager") if bare else model)(ours)
    torch.autograd.backward((y, state), (mine(dy), shares[rank]))
    assert_near(from_all(y, dy), want_y, dtype, "outputs")
    assert_near(state, want_state, dtype, "outputs")
    for name, leaf in ours.items():
        got = from_all(leaf.grad, inputs[name]) if name in BY_TOKEN else summed(leaf.grad)
        assert_near(got, whole[name].grad, dtype, "gradients" if leaf.ndim > 1 else "parameter_gradients")


class Layer(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.weights = torch.nn.ParameterDict({name: inputs[name].clone() for name in ("A", "D", "dt_bias")})

    def forward(self, **tensors):
        return ssd(**tensors, **self.weights, dt_softplus=True)[0].square().mean()


def compare_data_parallel(rank, ranks, device):
    inputs = torch_inputs(device, ranks, 70, 4, dtype=torch.float32, headdim=8, dstate=8)
    alone, shared = Layer(inputs), DistributedDataParallel(Layer(inputs))
    alone(**{name: inputs[name] for name in BY_TOKEN if name in inputs}).backward()
    shared(**{name: inputs[name][rank : rank + 1] for name in BY_TOKEN if name in inputs}).backward()
    for got, want in zip(shared.parameters(), alone.parameters(), strict=True):
        assert_near(got.grad, want.grad, torch.float32, "parameter_gradients")


def work(rank, ranks, store, transport, device):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        transport, init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timedelta(minutes=3)
    )
    for lengths in LENGTHS[ranks]:
        for dtype, bare in ((torch.float32, False), (torch.bfloat16, False), (torch.float32, True)):
            compare_context_parallel(rank, lengths, device, dtype, bare)
    compare_data_parallel(rank, ranks, device)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("ranks", "transport", "device"),
    [
        *((ranks, "gloo", "cpu") for ranks in (2, 3, 4)),
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ranks_agree_with_one_process(ranks, transport, device, tmp_path):
    torch.multiprocessing.spawn(
        work, (ranks, tmp_path / "store", transport, device), ranks
    )  # raises what a rank raises


def test_without_a_process_group():
    with pytest.raises(PlatformError, match="init_process_group"):
        distributed.ssd(**torch_inputs("cpu", 1, 4, 2))
