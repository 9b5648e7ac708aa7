"""`add_rmsnorm` through torch and JAX, and under mamba-ssm's names."""

import pytest
import torch

from ssdnumba import ArgumentError
from ssdnumba_adapters import mamba_ssm as adapter
from ssdnumba_adapters.torch import add_rmsnorm
from tests.adapters.hf.models import distance
from tests.adapters.test_layer_functions import everywhere

ROUNDING = {torch.bfloat16: 3e-3, torch.float32: 1e-6}  # relative L2


def leaves(device, x_dtype=torch.bfloat16):
    torch.manual_seed(0)
    x, residual, weight = torch.randn(3, 5, 64), 300 * torch.randn(3, 5, 64), torch.randn(64)
    return [each.to(device).requires_grad_() for each in (x.to(x_dtype), residual, weight)]


def exact(x, residual, weight):
    total = x.double() + (0 if residual is None else residual.double())
    return torch.nn.functional.rms_norm(total, [64], weight.double(), 1e-5), total


def gradients(results, used, inputs):
    """With both gradients of one size, and exact in bfloat16."""
    random = torch.Generator().manual_seed(1)
    weights = [(torch.randn(3, 5, 64, generator=random) / scale).bfloat16().to(inputs[0].device) for scale in (1, 256)]
    loss = sum((results[place] * weights[place]).double().sum() for place in used)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


@everywhere
@pytest.mark.parametrize("used", [[0, 1], [0], [1]], ids=str)
@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("save_rounded", [False, True])
def test_both_results_carry_gradients(device, used, way, save_rounded):
    def function(*tensors):
        return add_rmsnorm(*tensors, save_rounded=save_rounded)

    inputs, wide = leaves(device), [each.detach().double().requires_grad_() for each in leaves(device)]
    torch.compiler.reset()
    results = (function if way == "eager" else torch.compile(function, backend="aot_eager", fullgraph=True))(*inputs)
    assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]
    for got, want in zip(gradients(results, used, inputs), gradients(exact(*wide), used, wide), strict=True):
        bound = ROUNDING[torch.bfloat16 if save_rounded else got.dtype]
        assert distance(got, want) <= bound if want.any() else not got.any()


@pytest.mark.parametrize(("save_rounded", "kept"), [(False, torch.float32), (True, torch.bfloat16)])
def test_only_one_total_is_kept(save_rounded, kept):
    y, _ = add_rmsnorm(*leaves("cpu"), save_rounded=save_rounded)
    assert [each.dtype for each in y.grad_fn.saved_tensors if each is not None and each.ndim > 1] == [kept]


@everywhere
def test_a_float32_x_alone_with_a_bfloat16_y_under_torch_func(device):
    x, _, weight = (each.detach() for each in leaves(device, torch.float32))

    def gradient(function):
        return torch.func.vmap(torch.func.grad(lambda row: function(row)[0].double().sum()))(x)

    got = gradient(lambda row: add_rmsnorm(row, None, weight, out_dtype=torch.bfloat16))
    assert distance(got, gradient(lambda row: exact(row, None, weight))) <= ROUNDING[torch.float32]


@everywhere
def test_jax_gives_what_torch_gives(device):
    import jax

    from ssdnumba_adapters import jax as for_jax

    inputs = leaves(device)
    results = add_rmsnorm(*inputs)
    found, pull_back = jax.vjp(jax.jit(for_jax.add_rmsnorm), *(jax.dlpack.from_dlpack(t.detach()) for t in inputs))
    expected = *results, *torch.autograd.grad(results, inputs, results)
    for got, want in zip((*found, *pull_back(found)), expected, strict=True):
        torch.testing.assert_close(torch.from_dlpack(got), want, rtol=0, atol=0)


@everywhere
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("residual_in_fp32", [False, True])
def test_mamba_ssms_functions(device, has_residual, residual_in_fp32):
    x, residual, weight = leaves(device)
    residual = residual.bfloat16() if has_residual else None
    options = {"residual": residual, "eps": 1e-5, "residual_in_fp32": residual_in_fp32}
    y, total = results = adapter.rms_norm_fn(x, weight, None, prenorm=True, **options)
    assert total.dtype == (torch.float32 if residual_in_fp32 and not has_residual else torch.bfloat16)
    assert torch.equal(adapter.layer_norm_fn(x, weight, None, is_rms_norm=True, **options), y)
    want = exact(x, residual, weight)
    for got, expected in zip(
        (*results, *gradients(results, [0, 1], [x, weight])),
        (*want, *gradients(want, [0, 1], [x, weight])),
        strict=True,
    ):
        assert distance(got.detach(), expected.detach()) <= 2 * ROUNDING[torch.bfloat16]


@pytest.mark.parametrize("name", ["x1", "weight1", "rowscale", "dropout_p", "return_dropout_mask", "is_rms_norm"])
def test_what_we_do_not_compute_is_refused_by_name(name):
    x, _, weight = leaves("cpu")
    value = {"dropout_p": 0.1, "return_dropout_mask": True, "is_rms_norm": False}.get(name, x)
    with pytest.raises(ArgumentError, match=f"^{name} is"):
        adapter.layer_norm_fn(x, weight, None, **{"is_rms_norm": True, name: value})
