import inspect
import math
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from ssdnumba import ArgumentError
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined, selective_state_update
from tests.harness import every_backend
from tests.ops.scan.recurrence import plain_scan
from tests.torch_inputs import assert_near, device_of, leaves_of, torch_inputs


def inputs_on(backend, batch, seqlen):
    """The dtype picks the GPU backend."""
    inputs = torch_inputs(
        backend, batch, seqlen, 4, dtype=torch.bfloat16 if backend == "hopper" else torch.float32, headdim=16, dstate=32
    )
    return inputs | {"A": inputs["A"] / 20, "initial_states": torch.randn(batch, 4, 16, 32, device=device_of(backend))}


def separate_calls(inputs, starts_by_row):
    """In float64. Only a row's first sequence has the initial state, and its last gives the final one."""
    rows, finals = [], []
    for row, starts in enumerate(starts_by_row):
        tensors = {name: tensor[row : row + 1] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}
        initial = tensors.pop("initial_states")
        initial = torch.cat([initial, initial.new_zeros(len(starts) - 1, *initial.shape[1:])])
        y, states = plain_scan(
            **tensors, initial_state=initial, cu_seqlens=[*starts, inputs["x"].shape[1]], dt_softplus=True
        )
        rows.append(y)
        finals.append(states)
    return torch.cat(rows), finals


def seq_idx_of(starts_by_row, seqlen, device):
    return (
        torch.stack([3 + (torch.arange(seqlen)[:, None] >= torch.tensor(starts)).sum(1) for starts in starts_by_row])
        .int()
        .to(device)
    )


def test_the_signatures_are_those_of_mamba_ssm():
    def defaults(function):
        return [
            (p.name, p.default) if p.default is not p.empty else p.name
            for p in inspect.signature(function).parameters.values()
        ]

    optional = [(name, None) for name in ("D", "z", "dt_bias")]
    assert defaults(mamba_chunk_scan_combined) == [
        *(
            "x",
            "dt",
            "A",
            "B",
            "C",
            "chunk_size",
            *optional,
            ("initial_states", None),
            ("seq_idx", None),
            ("cu_seqlens", None),
        ),
        *(("dt_softplus", False), ("dt_limit", (0.0, math.inf)), ("return_final_states", False)),
        *(("return_varlen_states", False), ("state_dtype", None)),
    ]
    assert defaults(selective_state_update) == [
        "state",
        "x",
        "dt",
        "A",
        "B",
        "C",
        *optional,
        ("dt_softplus", False),
        ("state_batch_indices", None),
    ]


def test_it_needs_neither_triton_nor_mamba_ssm():
    script = """
import sys
sys.modules["triton"] = sys.modules["mamba_ssm"] = None
import torch
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined as scan
x = torch.ones(1, 3, 1, 1)
print(scan(x, x[..., 0], torch.zeros(1), x, x, 256).flatten().tolist())
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        == "[1.0, 2.0, 3.0]\n"
    )


@every_backend
def test_seq_idx_in_a_batch_gives_separate_calls_and_their_gradients(backend):
    starts, inputs = [[0, 5, 64, 65, 200], [0], [0, 128, 259]], inputs_on(backend, 3, 260)
    ours, theirs = leaves_of(inputs), leaves_of({name: tensor.double().cpu() for name, tensor in inputs.items()})
    seq_idx = seq_idx_of(starts, 260, device_of(backend))
    y, final = mamba_chunk_scan_combined(
        **ours, chunk_size=7, seq_idx=seq_idx, dt_softplus=True, return_final_states=True
    )
    want_y, states = separate_calls(theirs, starts)
    want_final, dtype = torch.stack([of_row[-1] for of_row in states]), y.dtype
    assert_near(y, want_y, dtype, "outputs")
    assert_near(final, want_final, dtype, "outputs")
    dy, dfinal = torch.randn_like(y), torch.randn_like(final)
    torch.autograd.backward((y, final), (dy, dfinal))
    torch.autograd.backward((want_y, want_final), (dy.double().cpu(), dfinal.double().cpu()))
    for name in ours:
        assert_near(
            ours[name].grad, theirs[name].grad, dtype, "gradients" if ours[name].ndim > 1 else "parameter_gradients"
        )


@every_backend
def test_nothing_of_one_sequence_reaches_the_next(backend):
    inputs, seq_idx = inputs_on(backend, 1, 100), seq_idx_of([[0, 37]], 100, device_of(backend))
    louder = inputs | {"x": inputs["x"].clone(), "initial_states": 1e6 * inputs["initial_states"]}
    louder["x"][:, :37] *= 1e6
    first, second = (
        mamba_chunk_scan_combined(**i, chunk_size=256, seq_idx=seq_idx, dt_softplus=True) for i in (inputs, louder)
    )
    assert torch.equal(first[:, 37:], second[:, 37:])


@every_backend
def test_a_nan_in_dt_leaves_earlier_tokens_alone(backend):
    inputs = inputs_on(backend, 1, 8)
    want = mamba_chunk_scan_combined(**inputs, chunk_size=64, dt_softplus=True)
    inputs["dt"][:, 7] = torch.nan
    assert torch.equal(mamba_chunk_scan_combined(**inputs, chunk_size=64, dt_softplus=True)[:, :7], want[:, :7])


@every_backend
@pytest.mark.parametrize("with_seq_idx", [True, False])
def test_varlen_states_are_those_after_each_offset(backend, with_seq_idx):
    inputs, offsets, device = inputs_on(backend, 1, 200), [0, 5, 70, 71, 130, 200], device_of(backend)
    seq_idx = seq_idx_of([offsets[:-1]], 200, device) if with_seq_idx else None
    flags = {"dt_softplus": True, "return_final_states": True, "return_varlen_states": True}
    _, final, varlen = mamba_chunk_scan_combined(
        **inputs, chunk_size=64, seq_idx=seq_idx, cu_seqlens=torch.tensor(offsets, device=device), **flags
    )
    wide = {name: tensor.double().cpu() for name, tensor in inputs.items()}
    if with_seq_idx:
        expected = separate_calls(wide, [offsets[:-1]])[1][0]
    else:
        prefixes = (
            {name: t[:, :stop] if t.ndim > 1 and name != "initial_states" else t for name, t in wide.items()}
            for stop in offsets[1:]
        )
        expected = torch.cat([separate_calls(prefix, [[0]])[1][0] for prefix in prefixes])
    assert (final.dtype, varlen.dtype) == (torch.float32, inputs["C"].dtype)
    assert_near(varlen, expected, varlen.dtype, "outputs")


@every_backend
@pytest.mark.parametrize(("seqlen", "offsets"), [(0, [0, 0, 0]), (9000, [0, 0, 64, 64, 65, 70, 4000, 8999])])
def test_varlen_states_come_from_one_differentiable_scan(backend, seqlen, offsets):
    inputs, cu_seqlens = inputs_on(backend, 1, seqlen), torch.tensor(offsets, device=device_of(backend))
    flags = {"chunk_size": 64, "dt_softplus": True, "state_dtype": torch.float32}
    inputs["x"].requires_grad_()
    y, varlen = mamba_chunk_scan_combined(**inputs, **flags, cu_seqlens=cu_seqlens, return_varlen_states=True)
    plain = mamba_chunk_scan_combined(**inputs, **flags)
    assert torch.equal(y, plain) and not varlen.requires_grad
    assert torch.equal(*(torch.autograd.grad(each, inputs["x"], y.detach())[0] for each in (y, plain)))
    for state, (start, stop) in zip(varlen, pairwise(offsets), strict=True):
        prefix = {name: t[:, :stop] if t.ndim > 1 and name != "initial_states" else t for name, t in inputs.items()}
        want = mamba_chunk_scan_combined(**prefix, **flags, return_final_states=True)[1]
        assert_near(state[None], want * (stop > start), y.dtype, "outputs")


@pytest.mark.gpu
def test_seq_idx_makes_the_host_wait_for_nothing():
    inputs, seq_idx, offsets = (
        inputs_on("hopper", 1, 100),
        seq_idx_of([[0, 37]], 100, "cuda"),
        torch.tensor([0, 37, 100]).cuda(),
    )

    def call():
        return mamba_chunk_scan_combined(
            **inputs, chunk_size=64, seq_idx=seq_idx, cu_seqlens=offsets, return_varlen_states=True
        )

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a wait would be an error here
        results = call()
    graph.replay()
    assert all(map(torch.equal, results, call()))


def test_bad_input():
    inputs = inputs_on("cpu", 2, 10)
    with pytest.raises(ArgumentError, match="seq_idx has shape"):
        mamba_chunk_scan_combined(**inputs, chunk_size=64, seq_idx=torch.zeros(10))
    with pytest.raises(ArgumentError, match="a batch of 1"):
        mamba_chunk_scan_combined(**inputs, chunk_size=64, cu_seqlens=torch.tensor([0, 10]), return_varlen_states=True)


def test_errors_name_the_callers_arguments():
    inputs = inputs_on("cpu", 2, 10)
    with pytest.raises(ArgumentError, match=r"^seq_idx is on"):
        mamba_chunk_scan_combined(**inputs, chunk_size=64, seq_idx=torch.zeros(2, 10, device="meta"))
    with pytest.raises(ArgumentError, match=r"^initial_states has shape"):
        mamba_chunk_scan_combined(**inputs | {"initial_states": inputs["initial_states"][:1]}, chunk_size=64)
    state, x = torch.zeros(2, 8, 16), torch.zeros(2, 8)
    with pytest.raises(ArgumentError, match=r"^state_batch_indices holds 2"):
        selective_state_update(state, x, x, state[0], *state[:, :2], state_batch_indices=torch.tensor([0, 2]))


def test_state_dtype_is_that_of_the_varlen_states_alone():
    flags = {"return_final_states": True, "return_varlen_states": True, "state_dtype": torch.bfloat16}
    results = mamba_chunk_scan_combined(
        **inputs_on("cpu", 1, 10), chunk_size=64, cu_seqlens=torch.tensor([0, 10]), **flags
    )
    assert [result.dtype for result in results] == [torch.float32, torch.float32, torch.bfloat16]


@every_backend
@pytest.mark.parametrize("has_heads", [False, True])
def test_the_step_with_and_without_a_head_axis_does_not_clip(backend, has_heads):
    torch.manual_seed(0)
    heads, device = (3,) * has_heads, device_of(backend)
    x, dt, z = torch.randn(3, 2, *heads, 8, device=device)
    D, bias = torch.randn(2, *heads, 8, device=device)
    B, C = torch.randn(2, 2, *(1,) * has_heads, 16, device=device)
    A, pool = (
        -torch.rand(*heads, 8, 16, device=device, requires_grad=True),
        torch.randn(4, *heads, 8, 16, device=device),
    )
    rows, step = torch.tensor([3, 1], device=device), (dt + bias)[..., None]
    assert step.min() < 0
    want = pool[rows] * (step * A).exp() + step * x[..., None] * B[..., None, :]
    y = selective_state_update(pool, x, dt, A, B, C, D, z, bias, False, rows)
    assert_near(pool[rows], want, torch.float32, "outputs")
    assert_near(y, ((want * C[..., None, :]).sum(-1) + D * x) * torch.nn.functional.silu(z), torch.float32, "outputs")
