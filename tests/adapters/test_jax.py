import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ssdnumba
from ssdnumba import ArgumentError
from ssdnumba_adapters.jax import conv1d, ssd
from tests.harness import assert_same_bits, every_backend, run
from tests.ops.scan.hard_inputs import sample
from tests.ops.scan.strategies import BY_TOKEN, log_decays
from tests.torch_inputs import torch_inputs


def device_of(backend):
    return jax.devices("cpu" if backend == "cpu" else "cuda")[0]


def on(backend, arrays):
    return jax.device_put(arrays, device_of(backend))


def value_and_gradients(scan, inputs):
    results, pull_back = jax.vjp(lambda tensors: scan(**tensors), inputs)
    return results, pull_back(results)[0]


def softplus_ssd(**tensors):
    return ssd(**tensors, dt_softplus=True)


@every_backend
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "packing",
    [
        {},
        {"cu_seqlens": np.array([0, 70, 900], np.int32)},
        {"seq_idx": np.int32([[4, -1, 0]]).repeat([70, 30, 900], 1)},
    ],
    ids=["plain", "packed", "documents"],
)
@pytest.mark.parametrize("has_log_decay", [False, True])
def test_results_and_gradients_are_those_of_the_core(backend, transform, packing, has_log_decay):
    inputs = sample(1000, nseqs=2 if "cu_seqlens" in packing else 1)
    inputs["z"] = inputs["x"][:, ::-1].copy()
    inputs |= {"log_decay": log_decays(inputs["dt"].shape).astype(np.float32)} if has_log_decay else {}

    def scan(**tensors):
        return ssd(**tensors, **packing, dt_softplus=True, backend=backend)

    results, gradients = transform(lambda tensors: value_and_gradients(scan, tensors))(on(backend, inputs))
    y, state = run(ssdnumba.ssd, backend, inputs | packing, dt_softplus=True)
    expected = run(
        ssdnumba.ssd_backward, backend, inputs | packing | {"dy": y, "dfinal_state": state}, dt_softplus=True
    )
    assert results[0].devices() == {device_of(backend)}
    for got, want in (
        *zip(results, (y, state), strict=True),
        *((gradients[name], getattr(expected, name)) for name in inputs),
    ):
        assert_same_bits(np.asarray(got), want)


@every_backend
def test_vmap_of_grad_over_some_inputs(backend):
    inputs = on(backend, sample(70, np.float32 if backend == "portable" else jnp.bfloat16))
    stacked = {name: jnp.stack([inputs[name], inputs[name] / 2]) for name in ("x", "A")}
    gradient = jax.grad(
        lambda some: ssd(**inputs | some, dt_softplus=True, return_final_state=False)[0].astype("float32").sum()
    )
    together = jax.jit(jax.vmap(gradient))(stacked)
    for index in range(2):
        for name, want in gradient({name: array[index] for name, array in stacked.items()}).items():
            assert_same_bits(np.asarray(together[name][index]), np.asarray(want))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("portable", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("over", ["batch", "heads"])
def test_shard_map(backend, over):
    inputs = sample(70, np.float32, batch=2, nheads=4, headdim=8, dstate=8)
    devices = jax.devices(device_of(backend).platform)[:2]
    assert len(devices) == 2 or backend != "cpu"
    if over == "batch":
        specs = {name: P("d") if array.ndim > 1 else P() for name, array in inputs.items()}
    else:  # B and C are shared by all heads, so their gradients are summed over the mesh
        specs = {name: P(None, None, "d") if name in BY_TOKEN else P("d") for name in inputs}
        specs |= {"B": P(), "C": P(), "initial_state": P(None, "d")}
    mesh, outputs = Mesh(np.array(devices), "d"), (specs["x"], specs["initial_state"])
    sharded = jax.shard_map(lambda tensors: softplus_ssd(**tensors), mesh=mesh, in_specs=(specs,), out_specs=outputs)
    got = jax.jit(lambda tensors: value_and_gradients(lambda **t: sharded(t), tensors))(inputs)
    want = value_and_gradients(softplus_ssd, on(backend, inputs))
    for first, second in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.asarray(first) - np.asarray(second)) <= 1e-5 * np.linalg.norm(second)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_mask_is_not_given_a_gradient_of_zero(transform):
    x, weight, mask = jnp.ones((1, 5, 8)), jnp.ones((8, 2)), jnp.ones((1, 5)) / 2
    loss = transform(lambda x, mask: conv1d(x, weight, mask=mask)[0].sum())
    assert jax.grad(loss)(x, mask)[0, :, 0].tolist() == [1, 1, 1, 1, 0.5]
    with pytest.raises(ArgumentError, match="mask is differentiated"):
        jax.grad(loss, 1)(x, mask)


def test_a_wrong_shape_is_an_error_while_tracing():
    inputs = sample(10)
    with pytest.raises(ArgumentError, match="dt has shape"):
        jax.eval_shape(softplus_ssd, **inputs | {"dt": inputs["dt"][:, 1:]})


@every_backend
def test_the_core_returns_new_jax_arrays_and_writes_into_none(backend):
    inputs = sample(70)
    arrays = on(backend, inputs)
    for got, want in zip(ssdnumba.ssd(**arrays, backend=backend), run(ssdnumba.ssd, backend, inputs), strict=True):
        assert got.devices() == {device_of(backend)}
        assert_same_bits(np.asarray(got), want)
    for name, target in (("out", "x"), ("final_state", "initial_state")):
        with pytest.raises(ArgumentError, match=f"{name} is read-only"):
            ssdnumba.ssd(**arrays, **{name: arrays[target]})
        assert_same_bits(np.asarray(arrays[target]), inputs[target])


@pytest.mark.gpu
def test_the_bits_are_those_of_torch():
    tensors = torch_inputs("hopper", 2, 700, 8)
    results = jax.jit(softplus_ssd)(**{name: jnp.from_dlpack(tensor) for name, tensor in tensors.items()})
    for got, want in zip(results, ssdnumba.ssd(**tensors, dt_softplus=True), strict=True):
        assert torch.equal(torch.from_dlpack(got), want)
