"""Mamba-3 in each adapter gives the core's bits, and mamba-ssm's own layer is right on it."""

import copy
import importlib
from unittest import mock

import jax
import numpy as np
import pytest
import torch

from benchmarks import oracle
from ssdnumba import ArgumentError, Mamba3State
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.runtime.torch_views import torch_dtypes
from ssdnumba_adapters import jax as jax_adapter
from ssdnumba_adapters.mamba_ssm import mamba3_siso_combined
from ssdnumba_adapters.torch import mamba3, mamba3_step
from tests.adapters.test_layer_functions import everywhere
from tests.adapters.test_real_layers import enabled, every_dtype, without_triton  # noqa: F401
from tests.harness import assert_same_bits, every_backend
from tests.ops.mamba3 import calls
from tests.ops.mamba3.calls import BY_TOKEN, DFINAL, FINAL
from tests.torch_inputs import assert_equal, device_of

RESULTS, COTANGENTS = ("out", *FINAL), ("dy", *DFINAL)


def core_call(backend):
    inputs = calls.inputs_for([70, 0, 131], BFLOAT16 if backend == "hopper" else FLOAT32)
    return inputs, calls.forward(backend, inputs) | calls.backward(backend, inputs)


def to_torch(array, device):
    return torch.from_numpy(array.astype(FLOAT32)).to(device, getattr(torch, array.dtype.name))


def through_mamba_ssm(x, dt, log_decay, B, C, trap, angles, B_bias, C_bias, D, z, initial_state, cu_seqlens):
    arguments = C, B, x, log_decay.mT, dt.mT, trap.mT, C_bias, B_bias, angles, D, z, initial_state
    y, *final = mamba3_siso_combined(*arguments, return_final_states=True, cu_seqlens=cu_seqlens)
    return y, Mamba3State(*final)


@every_backend
@pytest.mark.parametrize("function", [mamba3, through_mamba_ssm], ids=["torch", "mamba-ssm"])
@pytest.mark.parametrize("compiled", [False, True])
def test_torch(backend, function, compiled):
    inputs, wanted = core_call(backend)
    tensors = {name: to_torch(array, device_of(backend)) for name, array in inputs.items()}
    leaves = {name: each.requires_grad_() for name, each in calls.of_forward(tensors).items() if name != "cu_seqlens"}
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    y, final = function(**calls.with_tuples(calls.of_forward(tensors)))
    gradients = torch.autograd.grad([y, *final], list(leaves.values()), [tensors[name] for name in COTANGENTS])
    assert isinstance(final, Mamba3State)
    names = *RESULTS, *(f"d{name}" for name in leaves)
    assert_equal([y, *final, *gradients], [to_torch(wanted[name], y.device) for name in names])


@every_backend
def test_jax(backend):
    inputs, wanted = core_call(backend)
    offsets, device = inputs.pop("cu_seqlens"), jax.devices(device_of(backend))[0]

    @jax.jit
    def value_and_gradients(arrays):
        def results(given):
            y, final = jax_adapter.mamba3(**calls.with_tuples(given), cu_seqlens=offsets, backend=backend)
            return y, *final

        found, pull_back = jax.vjp(results, calls.of_forward(arrays))
        (gradients,) = pull_back(tuple(arrays[name] for name in COTANGENTS))
        return dict(zip(RESULTS, found, strict=True)) | {f"d{name}": each for name, each in gradients.items()}

    found = value_and_gradients(jax.device_put(inputs, device))
    assert found.keys() == wanted.keys()
    for name, got in found.items():
        assert_same_bits(np.asarray(got), wanted[name])


def test_a_compiled_step_updates_its_state():
    inputs = calls.of_forward(calls.inputs_for([1], FLOAT32, batch=2))
    tensors = calls.with_tuples({name: to_torch(array, "cpu") for name, array in inputs.items()})
    want, final = mamba3(**tensors)
    state = tensors.pop("initial_state")
    step = torch.compile(mamba3_step, backend="aot_eager", fullgraph=True)
    got = step(state, **tensors | {name: tensors[name][:, 0] for name in BY_TOKEN})
    torch.testing.assert_close([got, *state], [want[:, 0], *final])


def test_errors_have_mamba_ssms_names():
    x, scalars, bias = torch.ones(1, 5, 2, 8), torch.ones(1, 2, 5), torch.ones(2, 8)
    with pytest.raises(ArgumentError, match=r"DT has shape \(1, 5, 2\); \(batch, nheads, seqlen\) = \(1, 2, 5\)"):
        mamba3_siso_combined(x, x, x, scalars, scalars.mT, scalars, bias, bias, x[..., :4])
    with pytest.raises(ArgumentError, match=r"K_bias has shape \(2, 3\)"):
        mamba3_siso_combined(x, x, x, scalars, scalars, scalars, bias, bias[:, :3], x[..., :4])


def real_layer(device, dtype, **options):
    from mamba_ssm.modules.mamba3 import Mamba3

    torch.manual_seed(0)
    layer = Mamba3(128, headdim=64, layer_idx=0, device=device, dtype=dtype, **options)
    for bias in (layer.B_bias, layer.C_bias):
        torch.nn.init.normal_(bias, 1, 0.3)
    return layer


def exact_scan(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, **_):
    tensors = {"x": V, "dt": DT.mT, "log_decay": ADT.mT, "B": K, "C": Q, "trap": Trap.mT, "angles": Angles, "D": D}
    return oracle.mamba3(tensors | {"B_bias": K_bias, "C_bias": Q_bias} | ({} if Z is None else {"z": Z}))


def exact_layer(layer, hidden, lengths):
    """A float64 copy's result and leaves. Its projection is rounded, as the scan gets it."""
    exact, dtype = copy.deepcopy(layer).cpu().double(), hidden.dtype
    exact.in_proj.register_forward_hook(lambda _, __, out: out + (out.to(dtype) - out).detach())
    hidden = hidden.detach().cpu().double().requires_grad_()
    with mock.patch.object(importlib.import_module(type(layer).__module__), "mamba3_siso_combined", exact_scan):
        return torch.cat([exact(part) for part in hidden.split(lengths, 1)], 1), [hidden, *exact.parameters()]


@everywhere
@pytest.mark.usefixtures("without_triton")
@every_dtype
@pytest.mark.parametrize(
    ("lengths", "options"),
    [([600], {}), ([300, 1, 299], {"ngroups": 2, "rope_fraction": 1.0, "is_outproj_norm": True})],
    ids=["plain", "packed"],
)
def test_mamba_ssms_layer_trains(device, dtype, lengths, options):
    layer, bounds = real_layer(device, dtype, **options), MIXER_BOUNDS[torch_dtypes()[dtype]]
    hidden = torch.randn(1, sum(lengths), 128, device=device, dtype=dtype, requires_grad=True)
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int() if len(lengths) > 1 else None
    got, (want, leaves), dy = (
        layer(hidden, cu_seqlens=offsets),
        exact_layer(layer, hidden, lengths),
        torch.randn_like(hidden),
    )
    oracle.require_close("y", got.detach().cpu(), want.detach(), None, bounds.outputs)
    ours = {"hidden": hidden} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(got, list(ours.values()), dy), torch.autograd.grad(want, leaves, dy.cpu().double())
    for name, found, wanted in zip(ours, *gradients, strict=True):
        oracle.require_close(f"the gradient of {name}", found.cpu(), wanted, None, bounds.gradients)


@everywhere
@pytest.mark.usefixtures("without_triton")
def test_it_keeps_the_documents_of_seq_idx_apart(device):
    layer, hidden = real_layer(device, torch.float32), torch.randn(2, 100, 128, device=device)
    seq_idx = torch.tensor([[0] * 30 + [1] * 70, [1] * 65 + [0] * 25 + [-1] * 10], device=device)
    want = exact_layer(layer, hidden.flatten(0, 1)[None, :190], [30, 70, 65, 25])[0].detach()
    hidden[1, 90:] = torch.nan
    got = layer(hidden, seq_idx=seq_idx)
    oracle.require_close("y", got.detach().cpu().flatten(0, 1)[None, :190], want, None, MIXER_BOUNDS[FLOAT32].outputs)
    got.sum().backward()
    assert not got[1, 90:].any()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    assert torch.equal(layer(hidden[:, :30], seq_idx=seq_idx[:, :30]), layer(hidden[:, :30]))
    with pytest.raises(ArgumentError, match="pass cu_seqlens"):
        layer(hidden, seq_idx=seq_idx, inference_params=mock.Mock(seqlen_offset=0, key_value_memory_dict={}))
    with pytest.raises(ArgumentError, match=r"seq_idx has shape \(1, 100\); \(2, 100\)"):
        layer(hidden, seq_idx=seq_idx[:1])


@everywhere
@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"ngroups": 2, "is_outproj_norm": True}], ids=["plain", "normed"])
def test_its_decode_continues_its_prefill(device, dtype, options):
    layer, hidden = real_layer(device, dtype, **options), torch.randn(2, 200, 128, device=device, dtype=dtype)
    cache = mock.Mock(seqlen_offset=0, key_value_memory_dict={})
    with torch.no_grad():
        parts = [layer(hidden[:, :70], inference_params=cache)]
        for cache.seqlen_offset in range(70, 199):
            parts.append(layer(hidden[:, cache.seqlen_offset, None], inference_params=cache))
        parts.append(layer.step(hidden[:, 199], *cache.key_value_memory_dict[0])[0][:, None])
        got, want = (
            y.unflatten(1, (20, -1)) for y in (torch.cat(parts, 1).cpu(), exact_layer(layer, hidden, [200])[0])
        )
    oracle.require_close("y", got, want, 1, MIXER_BOUNDS[torch_dtypes()[dtype]].outputs)
    with pytest.raises(ArgumentError, match="u has 2 tokens"):
        layer(hidden[:, :2], inference_params=cache)


@pytest.mark.gpu
@pytest.mark.usefixtures("without_triton")
def test_its_decode_in_a_cuda_graph():
    layer, hidden = real_layer("cuda", torch.bfloat16), torch.randn(2, 128, device="cuda", dtype=torch.bfloat16)
    eager, replayed = (layer.allocate_inference_cache(2, 9) for _ in range(2))
    with torch.no_grad():
        want = [layer.step(hidden, *eager)[0] for _ in range(3)][-1]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = layer.step(hidden, *replayed)[0]
    for _ in range(3):
        graph.replay()
    assert_equal([got, *replayed], [want, *eager])
