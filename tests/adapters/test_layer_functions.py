"""The convolution, the norm and the mixer through torch and JAX, and under mamba-ssm's names."""

import numpy as np
import pytest
import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import Case
from ssdnumba import ArgumentError
from ssdnumba.samples import mixer_inputs
from ssdnumba_adapters import mamba_ssm as adapter
from ssdnumba_adapters import torch as torch_adapter

everywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
every_operation = pytest.mark.parametrize(
    ("name", "has_documents"),
    [("conv1d", False), ("conv1d", True), ("rmsnorm", False), ("mixer", False), ("mixer", True)],
)
SIZES = {"headdim": 8, "ngroups": 2}


def call_of(name, has_documents=False):
    inputs = mixer_inputs(2, 70, 4, 8, 2, 16, np.dtype(np.float32))
    z, xBC, _ = (part.copy() for part in np.split(inputs["zxbcdt"], [32, -4], -1))
    documents = {"seq_idx": markers("cpu").numpy()} if has_documents else {}
    of_conv = {"x": xBC, "weight": inputs["conv_weight"], "bias": inputs["conv_bias"]}
    return {
        "conv1d": (of_conv, {"activation": "silu"} | documents),
        "rmsnorm": ({"x": xBC[..., :32].copy(), "z": z, "weight": inputs["norm_weight"]}, {"group_size": 16}),
        "mixer": (inputs, SIZES | documents),
    }[name]


def first(results):
    return results[0] if isinstance(results, tuple) else results


def assert_as_the_core(name, has_documents, y, gradients):
    """The loss is half the sum of y's squares."""
    inputs, options = call_of(name, has_documents)
    want = first(getattr(ssdnumba, name)(**inputs, **options))
    expected = getattr(ssdnumba, f"{name}_backward")(want, **inputs, **options)
    for got, right in ((y, want), *((gradients[key], getattr(expected, key)) for key in inputs)):
        np.testing.assert_allclose(got, right, atol=2e-4 * abs(right).max())


def assert_close(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=1e-4 * float(want.detach().abs().max()))


@everywhere
@every_operation
@pytest.mark.parametrize("compiled", [False, True])
def test_torch(device, name, has_documents, compiled):
    inputs, options = call_of(name, has_documents)
    leaves = {key: torch.tensor(array, device=device, requires_grad=True) for key, array in inputs.items()}
    function = getattr(torch_adapter, name)
    options |= {"seq_idx": markers(device)} if has_documents else {}
    torch._dynamo.reset()
    y = first(
        (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(**leaves, **options)
    )
    y.backward(y.detach())
    assert_as_the_core(name, has_documents, y.detach().cpu(), {key: leaf.grad.cpu() for key, leaf in leaves.items()})


@everywhere
@every_operation
def test_jax(device, name, has_documents):
    import jax

    from ssdnumba_adapters import jax as jax_adapter

    def loss(inputs):
        y = first(getattr(jax_adapter, name)(**inputs, **call_of(name, has_documents)[1]))
        return (y * y).sum() / 2, y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(jax.device_put(call_of(name)[0], jax.devices(device)[0]))
    assert_as_the_core(name, has_documents, y, gradients)


@pytest.mark.gpu
def test_a_graph_of_prefill_and_steps_follows_its_inputs():
    given = Case("", 2, 70, 4, **SIZES, dstate=16).mixer_inputs(0, torch.float32)
    rows = given.pop("zxbcdt")

    def serve():
        y, *states = torch_adapter.mixer(rows[:, :68], **given, **SIZES)
        return torch.cat(
            [y, *(torch_adapter.mixer_step(*states, rows[:, t], **given, **SIZES)[:, None] for t in (68, 69))], 1
        )

    serve()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = serve()
    rows.normal_()
    graph.replay()
    assert_close(y, oracle.mixer(given | {"zxbcdt": rows}, **SIZES))


def fused(t, **options):
    return adapter.mamba_split_conv1d_scan_combined(
        t["zxbcdt"], t["conv_weight"], t["conv_bias"], t["dt_bias"], t["A"], t["D"], 256,
        rmsnorm_weight=t.get("norm_weight"), rmsnorm_eps=1e-5, norm_before_gate=False, **SIZES | options,
    )  # fmt: skip


def leaves_of(device, dtype=torch.float32):
    tensors = Case("", 2, 70, 4, **SIZES, dstate=16).mixer_inputs(0, dtype, device)
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def assert_same_function(got, want, leaves):
    dy = torch.randn_like(got)
    for ours, exact in zip(*((y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))) for y in (got, want)), strict=True):
        assert_close(ours, exact)


@everywhere
def test_the_fused_function_with_an_mlp_a_projection_and_a_skip_for_each_channel(device):
    t = leaves_of(device) | {"D": torch.randn(4, 8, device=device, requires_grad=True)}
    mlp, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 70, 10), (6, 37), 6))
    row = {"zxbcdt": torch.cat([mlp, t["zxbcdt"]], -1)}
    got, final = fused(t | row, headdim=None, outproj_weight=weight, outproj_bias=bias, return_final_states=True)
    want = (
        torch.cat([torch.nn.functional.silu(mlp[..., :5]) * mlp[..., 5:], oracle.mixer(t, **SIZES)], -1)
        @ weight.double().T
    )
    assert (final.shape, final.dtype) == ((2, 4, 8, 16), torch.float32)
    assert_same_function(got, want + bias, [*t.values(), mlp, weight, bias])


LENGTHS = [17, 1, 2, 45, 5]


def markers(device):
    """They start at 7, come back to it, and end in padding."""
    return torch.tensor([7, 8, 7, 2, -1]).repeat_interleave(torch.tensor(LENGTHS)).expand(2, -1).int().to(device)


@everywhere
@pytest.mark.parametrize("normalises", [False, True])
def test_the_fused_function_keeps_documents_apart(device, normalises):
    t = {name: leaf for name, leaf in leaves_of(device).items() if normalises or name != "norm_weight"}
    want = [oracle.mixer(t | {"zxbcdt": part}, **SIZES) for part in t["zxbcdt"].split(LENGTHS, 1)]
    assert_same_function(fused(t, seq_idx=markers(device)), torch.cat([*want[:-1], 0 * want[-1]], 1), [*t.values()])


@everywhere
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_causal_conv1d_fn(device, channels_last, packed):
    shapes = (2, 70, 24), (24, 4), 24, (2, 24, 3)
    leaves = x, weight, bias, initial = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    given, out = x.mT if channels_last else x.mT.contiguous(), torch.empty_like(initial)
    y, final = adapter.causal_conv1d_fn(
        given, weight, bias, markers(device) if packed else None, initial, True, out, "swish"
    )
    parts = x.split(LENGTHS, 1) if packed else [x]
    want = [oracle.conv1d(torch.cat([initial.mT, parts[0]], 1), weight, bias)[:, 3:]]
    want += [oracle.conv1d(part, weight, bias) * (index < 3) for index, part in enumerate(parts[1:])]
    assert final is out
    assert_same_function(torch.cat([y, final], 2), torch.cat([*want, x[:, -3:] * (not packed)], 1).mT, leaves)


@everywhere
@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("rows", [None, [3, -1, 0]])
def test_causal_conv1d_update(device, is_ring, rows):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((3, 24, 12), (24, 4), 24))
    pool, want = torch.zeros(3 if rows is None else 4, 24, 5, device=device), oracle.conv1d(x.mT, weight, bias).mT
    indices, starts, done = rows and torch.tensor(rows, device=device), torch.tensor([0, 4, 13], device=device), 0
    if rows:
        want[1] = 0
    for count in (1, 3, 1, 7):
        tokens = slice(done, done + count) if done else 0
        y = adapter.causal_conv1d_update(
            x[..., tokens], pool, weight, bias, "silu", starts + done if is_ring else None, indices
        )
        assert_close(y, want[..., tokens])
        done += count
    assert torch.equal(pool[0 if rows else 2], x[2, :, -5:].roll((13 + done) * is_ring, 1))
    assert not rows or not pool[1:3].any()


@everywhere
def test_a_nan_in_padding_stays_out_of_the_convolutions_gradients(device):
    x, weight = torch.randn(1, 8, 12, device=device), torch.randn(8, 4, device=device, requires_grad=True)
    (want,) = torch.autograd.grad(adapter.causal_conv1d_fn(x[..., :8], weight, activation="silu").sum(), weight)
    x[..., 8:], seq_idx = torch.nan, torch.tensor([[0] * 8 + [-1] * 4], device=device)
    adapter.causal_conv1d_fn(x, weight, seq_idx=seq_idx, activation="silu").sum().backward()
    assert_close(weight.grad, want)


@everywhere
@pytest.mark.parametrize("tokens", [1, 2])
def test_their_functions_ignore_autocast(device, tokens):
    x, state = torch.full((1, 8, tokens), 1e5, device=device), torch.zeros(1, 8, 3, device=device)
    weight, t = torch.ones(8, 4, device=device), leaves_of(device)
    with torch.autocast(device, torch.float16):
        results = adapter.causal_conv1d_update(x, state, weight), adapter.causal_conv1d_fn(x, weight), fused(t)
    assert results[0][0, 0].tolist() == results[1][0, 0].tolist() == [1e5, 2e5][:tokens]
    assert state[0, 0].tolist() == [0, 1e5 * (tokens - 1), 1e5]
    assert torch.equal(results[2], fused(t))


def test_causal_conv1d_varlen_states():
    x = torch.arange(1.0, 7.0)[:, None]
    states = adapter.causal_conv1d_varlen_states(x, torch.tensor([0, 1, 1, 6]), 3)
    assert states[:, 0].tolist() == [[0, 0, 1], [0, 0, 0], [4, 5, 6]]
    assert adapter.causal_conv1d_varlen_states(x[:0], torch.tensor([0, 0]), 3).tolist() == [[[0, 0, 0]]]


def test_rmsnorm_fn_gates_last_by_default():
    x, z, weight = torch.randn(5, 24), torch.randn(5, 24), torch.randn(24)
    want = oracle.rmsnorm(x, weight, None, 8, 1e-6) * torch.nn.functional.silu(z)
    assert_close(adapter.rmsnorm_fn(x, weight, None, z, group_size=8), want)


def test_errors_use_their_names():
    with pytest.raises(ArgumentError, match="rmsnorm_weight"):
        fused(leaves_of("cpu") | {"norm_weight": torch.ones(3)})
