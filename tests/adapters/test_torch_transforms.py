"""Forward mode, `torch.func`, batched gradients, versions, and `torch.compile` around what it cannot trace."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import ssdnumba
from ssdnumba import SSDError
from ssdnumba_adapters import mamba_ssm
from ssdnumba_adapters import torch as adapter
from tests.harness import both_devices
from tests.torch_inputs import assert_equal, leaves_of, token_of, torch_inputs


def small(backend="cpu"):
    return torch_inputs(backend, 1, 70, 2, dtype=torch.float32, headdim=4, dstate=4)


def state_for(inputs):
    return torch.ones(1, 2, 4, 4, device=inputs["dt"].device)


def loss_of(inputs):
    y, state = adapter.ssd(**inputs, dt_softplus=True)
    return y.square().sum() + state.sum()


def gradients_of(inputs):
    leaves = leaves_of(inputs)
    return torch.autograd.grad(loss_of(leaves), list(leaves.values()))


class Scan(torch.nn.Module):
    def forward(self, inputs):
        return adapter.ssd(**inputs)[0]


FUNCTIONS = {
    "core": lambda inputs: ssdnumba.ssd(**inputs)[0],
    "core step": lambda inputs: ssdnumba.ssd_step(state_for(inputs), **token_of(inputs)),
    "scan": Scan(),
    "scan into out": lambda inputs: adapter.ssd(**inputs, out=torch.empty_like(inputs["z"]))[0],
    "step": lambda inputs: adapter.ssd_step(state_for(inputs), **token_of(inputs)),
    "mamba_ssm": lambda inputs: mamba_ssm.mamba_chunk_scan_combined(**inputs, chunk_size=64),
    "exported": None,
}


def with_dual(function, value):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(value, value))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "differentiate", [with_dual, lambda f, D: torch.func.jvp(f, (D,), (D,)), lambda f, D: torch.func.jacfwd(f)(D)]
)
def test_forward_mode_is_refused(name, differentiate):
    inputs = small()
    function = FUNCTIONS[name] or torch.export.export(Scan(), (inputs,)).module()
    with pytest.raises(SSDError, match=r"forward-mode|under torch\.func"):
        differentiate(lambda D: function(inputs | {"D": D}), inputs["D"])


def test_forward_mode_may_pass_by_a_scan_of_constants():
    inputs, one = small(), torch.ones(())
    y, tangent = torch.func.jvp(lambda scale: scale * adapter.ssd(**inputs)[0], (one,), (one,))
    assert torch.equal(tangent, y)


@both_devices
@pytest.mark.parametrize("compiled", [False, True])
def test_func_grad(backend, compiled):
    inputs, gradient = small(backend), torch.func.grad(loss_of)
    assert_equal(
        (torch.compile(gradient, backend="aot_eager") if compiled else gradient)(inputs).values(), gradients_of(inputs)
    )


@both_devices
def test_gradients_for_each_sample(backend):
    inputs = small(backend)
    xs = torch.stack([inputs["x"], -2 * inputs["z"]])
    found = torch.func.vmap(lambda x: torch.func.grad(loss_of)(inputs | {"x": x}))(xs)
    for index, x in enumerate(xs):
        assert_equal([gradient[index] for gradient in found.values()], gradients_of(inputs | {"x": x}))


@both_devices
def test_batched_gradients_and_a_jacobian(backend):
    leaves = leaves_of(small(backend))
    y, _ = adapter.ssd(**leaves)
    dys = torch.randn(3, *y.shape, device=y.device)
    found = torch.autograd.grad(y, list(leaves.values()), dys, is_grads_batched=True, retain_graph=True)
    for index, dy in enumerate(dys):
        assert_equal([g[index] for g in found], torch.autograd.grad(y, list(leaves.values()), dy, retain_graph=True))
    inputs = small(backend)
    jacobian = torch.func.jacrev(lambda D: adapter.ssd(**inputs | {"D": D, "z": None})[0][0, 0])(inputs["D"])
    torch.testing.assert_close(jacobian.sum(-1), inputs["x"][0, 0])


def test_func_has_no_second_derivative():
    inputs = small()
    with pytest.raises(SSDError, match="no second derivative"):
        torch.func.grad(lambda A: torch.func.grad(loss_of)(inputs | {"A": A})["A"].sum())(inputs["A"])


@both_devices
@pytest.mark.parametrize("written", ["out", "final_state", "state", "sums"])
def test_every_write_of_the_core_is_seen_by_autograd(backend, written):
    inputs = small(backend)
    target = state_for(inputs) if "state" in written else torch.ones_like(inputs["x"])
    loss = (torch.ones_like(target, requires_grad=True) * target).sum()
    if written == "state":
        ssdnumba.ssd_step(target, **token_of(inputs))
    elif written == "sums":
        ssdnumba.cumsum(inputs["x"].numpy() if backend == "cpu" else inputs["x"], out=target)
    else:
        ssdnumba.ssd(**inputs, **{written: target})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@both_devices
@pytest.mark.parametrize("given", [np.asarray, torch.from_numpy])
def test_host_offsets_may_be_refilled_before_the_backward(backend, given):
    leaves, offsets = leaves_of(small(backend)), np.array([0, 30, 70])
    want, got = (adapter.ssd(**leaves, cu_seqlens=each)[0].sum() for each in ([0, 30, 70], given(offsets)))
    offsets[1] = 60
    assert_equal(*(torch.autograd.grad(loss, list(leaves.values())) for loss in (got, want)))


@both_devices
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_core_call_breaks_the_graph(backend, dynamic):
    def model(inputs):
        y, state = ssdnumba.ssd(**inputs | {"x": 2 * inputs["x"]}, cu_seqlens=[0, 70])
        token = ssdnumba.ssd_step(state, **token_of(inputs))
        return (
            token + 1,
            ssdnumba.ssd_backward(y, **inputs).x + 1,
            ssdnumba.cumsum(state) + 1,
            torch.tensor(ssdnumba.explain(**inputs).workspace_bytes),
        )

    torch._dynamo.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=dynamic)
    for inputs in (small(backend), {name: 2 * tensor for name, tensor in small(backend).items()}):
        assert_equal(compiled(inputs), model(inputs))


def test_a_mask_is_not_left_without_its_gradient():
    x, weight, mask = torch.ones(1, 5, 8), torch.ones(8, 2), torch.ones(1, 5, requires_grad=True)
    with pytest.raises(SSDError, match="mask requires a gradient"):
        adapter.conv1d(x, weight, mask=mask)
    with pytest.raises(SSDError, match="mask requires a gradient"):
        torch.func.grad(lambda mask: adapter.conv1d(x, weight, mask=mask)[0].sum())(mask.detach())
    with torch.no_grad():
        assert adapter.conv1d(x, weight, mask=mask)[0][0, :, 0].tolist() == [1, 2, 2, 2, 2]
