"""`MixerPool` at real sizes, in graphs and in other frameworks, and what it refuses."""

import numpy as np
import pytest
import torch

import ssdnumba
from ssdnumba import ArgumentError, ArgumentTypeError, MixerPool
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.ops.decode.kernels.config import BufferedStep, LayerStep
from ssdnumba.ops.pool import plan
from ssdnumba.plan.catalogue import Model, example
from ssdnumba.samples import mixer_inputs
from ssdnumba_adapters import torch as adapter
from tests.harness import both_devices
from tests.ops.mixer.test_step import REAL_SIZES
from tests.ops.scan.test_plans import H100, precompiled
from tests.torch_inputs import assert_equal, device_of


def layer(device, batch, seqlen, nheads=4, ngroups=1, headdim=16, dstate=16):
    """Its projection and its weights, with heads that forget slowly."""
    given = {
        name: torch.from_numpy(array.astype(FLOAT32)).to(device, getattr(torch, array.dtype.name))
        for name, array in mixer_inputs(batch, seqlen, nheads, headdim, ngroups, dstate, BFLOAT16).items()
        if name != "D"
    }
    given["A"] /= 20
    return given.pop("zxbcdt"), given | {"headdim": headdim, "ngroups": ngroups}


def assert_like_the_reference(results, zxbcdt, weights):
    """y or None, and perhaps both states."""
    given = {name: t.double().cpu() if torch.is_tensor(t) else t for name, t in (weights | {"zxbcdt": zxbcdt}).items()}
    for got, want in zip(results, ssdnumba.reference.mixer(**given), strict=False):
        if got is None:
            continue
        assert got.shape == want.shape
        assert worst_error(got.double().cpu().numpy(), want, None) <= MIXER_BOUNDS[BFLOAT16].outputs


@pytest.mark.gpu
@pytest.mark.parametrize(("nheads", "ngroups", "headdim", "dstate"), REAL_SIZES)
@pytest.mark.parametrize("state_dtype", ["float32", "float16"])
def test_graphs_of_a_large_and_a_small_batch_in_turns(nheads, ngroups, headdim, dstate, state_dtype):
    """The small one goes past the buffer, and is captured before anything is in it."""
    zxbcdt, weights = layer("cuda", 1, 45, nheads, ngroups, headdim, dstate)
    pool, token = MixerPool(64, **weights, state_dtype=state_dtype), zxbcdt.new_zeros(64, zxbcdt.shape[2])
    rows, graphs, outputs = torch.arange(64, device="cuda").roll(-5), {}, {}
    for batch in (1, 64):
        with torch.cuda.graph(graphs.setdefault(batch, torch.cuda.CUDAGraph())):
            outputs[batch] = pool.step(token[:batch], rows[:batch])
    if state_dtype == "float32":
        assert [type(kernel) for kernel in ssdnumba.explain(pool.step, token[:1], rows[:1]).kernels] == [LayerStep]
    assert BufferedStep in map(type, ssdnumba.explain(pool.step, token, rows).kernels)
    y = []
    for place, batch in enumerate([64] * 5 + [1, 1] + [64] * 32 + [1, 64, 1] + [64] * 3):
        token.copy_(zxbcdt[:, place])
        graphs[batch].replay()
        y.append(outputs[batch][:1].clone())
    assert_like_the_reference([torch.stack(y, 1), *pool.read([5])], zxbcdt, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("captures_accept", [True, False])
def test_a_step_drafts_and_accept_replay(captures_accept):
    zxbcdt, weights = layer("cuda", 2, 60)
    pool, rows = MixerPool(3, **weights, max_tokens=4), torch.tensor([2, 0], device="cuda")
    tokens, counts, graph = zxbcdt[:, :5].clone(), torch.zeros_like(rows), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.cat([pool.step(tokens[:, 0], rows)[:, None], pool.step(tokens[:, 1:], rows)], 1)
        if captures_accept:
            pool.accept(rows, counts)
    found, place = [], 0
    for count in (4, 0, 2, 3, 1, 4, 4, 4, 0, 2):
        tokens.fill_(torch.nan)[:, : 1 + count] = zxbcdt[:, place : place + 1 + count]
        counts.fill_(count)
        graph.replay()
        if not captures_accept:
            pool.accept(rows, counts)
        found.append(y[:, : 1 + count].clone())
        place += 1 + count
    assert_like_the_reference([torch.cat(found, 1), *pool.read(rows)], zxbcdt[:, :place], weights)


@pytest.mark.gpu
def test_batch_invariant_steps_give_the_same_bits_in_any_batch():
    zxbcdt, weights = layer("cuda", 64, 20, 32, 1, 64, 128)
    found = []
    for batch in (1, 64):
        pool = MixerPool(64, **weights, batch_invariant=True)
        found.append([pool.step(token[:batch], range(batch))[0] for token in zxbcdt.unbind(1)])
    assert_equal(*found)


@both_devices
@pytest.mark.parametrize("moves", ["nothing", "in its row", "a fork", "a copy", "a swap", "out and in", "a checkpoint"])
def test_a_request_goes_on_in_a_used_row_with_nothing_flushed(backend, moves):
    """Row 0 has its first 5 tokens, and rows 1 and 2 have NaN, all in the buffer."""
    zxbcdt, weights = layer(device_of(backend), 1, 12)
    pool, rest, row = MixerPool(3, **weights, max_tokens=6), zxbcdt[:, 5:], 1
    pool.step(torch.cat([zxbcdt[:, :6], *[torch.full_like(zxbcdt[:, :6], torch.nan)] * 2]), [0, 1, 2])
    pool.accept([0, 1, 2], [5, 6, 6])
    if moves == "nothing":
        pool.prefill(zxbcdt[:, :5], [1])
    elif moves == "in its row":
        pool.prefill(rest[:, :1], [0], from_rows=[0])
        rest, row = rest[:, 1:], 0
    elif moves == "a fork":
        pool.prefill(rest[:, :1].repeat(2, 1, 1), [2, 1], from_rows=[0, 0])
        rest = rest[:, 1:]
    elif moves == "a copy":
        pool.copy([0, 0], [2, 1])
        pool.copy([-1], [1])
    elif moves == "a swap":
        pool.copy([0, 1], [1, 0])
    elif moves == "out and in":
        pool.write([2, 1], *pool.read([0, 0]))
    else:
        pool.prefill(zxbcdt, [2], checkpoint_offsets=[5], checkpoint_rows=[1])
    for token in rest.unbind(1):
        pool.step(token, [row])
    assert_like_the_reference([None, *pool.read([row])], zxbcdt, weights)


def turn(pool, zxbcdt, rows, counts):
    first = pool.prefill(zxbcdt[:, :9], rows)
    second = pool.step(zxbcdt[:, 9], rows)
    drafts = pool.step(zxbcdt[:, 10:13], rows)
    pool.accept(rows, counts)
    return torch.cat([first, second[:, None], drafts[:, :2], pool.prefill(zxbcdt[:, 12:], rows, from_rows=rows)], 1)


@both_devices
def test_torch_compiles_it_whole_on_parameters(backend):
    device = device_of(backend)
    zxbcdt, weights = layer(device, 2, 20)
    parameters = {name: torch.nn.Parameter(t) if torch.is_tensor(t) else t for name, t in weights.items()}
    pool = adapter.MixerPool(3, **parameters, max_tokens=3)
    rows, counts = torch.tensor([2, 0], device=device), torch.tensor([2, 2], device=device)
    with pytest.raises(ArgumentError, match=r"torch\.no_grad"):
        pool.step(zxbcdt[:, 0], rows)
    compiled = torch.compile(turn, fullgraph=True, backend="aot_eager" if backend == "cpu" else "inductor")
    for call in (turn, compiled, compiled):
        with torch.no_grad():
            y = call(pool, zxbcdt, rows, counts)
        assert_like_the_reference([y, *pool.read(rows)], zxbcdt, weights)


@both_devices
def test_on_jax_arrays(backend):
    jax = pytest.importorskip("jax")
    zxbcdt, weights = layer(device_of(backend), 1, 6)
    pool = MixerPool(2, **{name: jax.dlpack.from_dlpack(t) if torch.is_tensor(t) else t for name, t in weights.items()})
    tokens = jax.dlpack.from_dlpack(zxbcdt)
    y = jax.numpy.concatenate([pool.prefill(tokens[:, :5], [1]), pool.step(tokens[:, 5], [1])[:, None]], 1)
    assert all(isinstance(each, jax.Array) for each in pool.read([1]))
    assert_like_the_reference([torch.from_dlpack(each) for each in (y, *pool.read([1]))], zxbcdt, weights)


@both_devices
def test_a_narrower_projection_is_taken_as_it_is(backend):
    zxbcdt, weights = layer(device_of(backend), 2, 20)
    pool = MixerPool(3, **weights, dtype="float32", max_tokens=3)
    assert_like_the_reference([turn(pool, zxbcdt, [2, 0], [2, 2]), *pool.read([2, 0])], zxbcdt, weights)


REFUSALS = {
    "rows holds 3, but the pool has only 3 rows": lambda pool, x: pool.step(x[:, 0], [0, 3]),
    "rows holds 1 more than once": lambda pool, x: pool.prefill(x, [1, 1]),
    "rows is None": lambda pool, x: pool.step(x[:, 0], None),
    "rows is a ragged list": lambda pool, x: pool.read([[0], 1]),
    r"rows has shape \(1,\)": lambda pool, x: pool.copy([0, 1], [2]),
    "from_rows holds 7, but the pool": lambda pool, x: pool.copy([7], [2]),
    "from_rows reads row 0, which another": lambda pool, x: pool.prefill(x, [0, 1], from_rows=[0, 0]),
    "checkpoint_rows is needed": lambda pool, x: pool.prefill(x, [0, 1], checkpoint_offsets=[1, 1]),
    "checkpoint_rows and rows both": lambda pool, x: pool.prefill(
        x, [0, 1], checkpoint_offsets=[1, 1], checkpoint_rows=[1, 2]
    ),
    "float32, which a pool of bfloat16 would round": lambda pool, x: pool.step(x[:, 0].float(), [0, 1]),
    "the step has 4 tokens; 1 to the pool's max_tokens, 3": lambda pool, x: pool.step(x[:, :4], [0, 1]),
    "zxbcdt has rows of": lambda pool, x: pool.prefill(x[..., 1:], [0, 1]),
    "no drafts wait": lambda pool, x: pool.accept([0, 1], [0, 0]),
    "conv_state has a length of 2": lambda pool, x: pool.write([0], x.new_ones(1, 96, 2), x.new_ones(1, 4, 16, 16)),
    r"^state has shape": lambda pool, x: pool.write([0], x.new_ones(1, 96, 3), x.new_ones(1, 4, 16, 8)),
}  # fmt: skip


@both_devices
@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_names_the_cause_and_loses_nothing(backend, message):
    zxbcdt, weights = layer(device_of(backend), 2, 5)
    pool = MixerPool(3, **weights, max_tokens=3, batch_invariant=True)  # so that the token is in the buffer
    y = pool.step(zxbcdt[:, 0], [0, 1])
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        REFUSALS[message](pool, zxbcdt)
    assert_like_the_reference([y[:, None], *pool.read([0, 1])], zxbcdt[:, :1], weights)


@both_devices
def test_only_accept_may_follow_drafts(backend):
    zxbcdt, weights = layer(device_of(backend), 2, 5)
    pool = MixerPool(3, **weights, max_tokens=3)
    states, y = pool.read([2]), pool.step(zxbcdt[:, :2], [0, 1])
    with pytest.raises(ArgumentError, match="counts holds 3, but the last step had 2 drafts"):
        pool.accept([0, 1], [3, 1])
    with pytest.raises(ArgumentError, match="rows holds 2, which has no drafts"):
        pool.accept([0, 2], [1, 1])
    for row in (1, 0):
        for method, *arguments in [
            (pool.prefill, zxbcdt[:1], [2]), (pool.step, zxbcdt[:1, 0], [2]), (pool.step, zxbcdt[:, :2], [0, 1]),
            (pool.copy, [0], [2]), (pool.read, [0]), (pool.write, [2], *states),
        ]:  # fmt: skip
            with pytest.raises(ArgumentError, match="call accept"):
                method(*arguments)
        pool.accept([row], [1])
    assert_like_the_reference([y[:, :1], *pool.read([0, 1])], zxbcdt[:, :1], weights)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"rows": 0}, "rows is 0"),
        ({"max_tokens": 9}, "max_tokens is 9"),
        ({"state_dtype": "int8"}, "state_dtype is 'int8'"),
        ({"headdim": 32}, "conv_weight has 96 channels"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"backend": "hopper"}, "on the CPU"),
    ],
)
def test_a_pool_that_cannot_work_is_not_made(wrong, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        MixerPool(**layer("cpu", 1, 1)[1] | {"rows": 2} | wrong)


def test_explain_changes_nothing():
    zxbcdt, weights = layer("cpu", 1, 2)
    pool = MixerPool(1, **weights, max_tokens=2)
    assert ssdnumba.explain(pool.step, zxbcdt, [0]).results == {"out": ((1, 2, 64), BFLOAT16)}
    assert ssdnumba.explain(pool.accept, [0], [1]).backend == "cpu"
    assert not any(each.any() for each in pool.read([0]))


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("state_dtype", [FLOAT32, BFLOAT16], ids=str)
def test_precompile_has_its_kernels(batch, state_dtype):
    sizes = plan.example_sizes(Model(BFLOAT16, 64, 128)) | {"batch": batch, "nseqs": batch, "seqlen": 99, "inputs": 3}
    for operation in (plan.PREFILL, plan.STEP, plan.ACCEPT, plan.COPY, plan.READ, plan.WRITE):
        indices = dict.fromkeys(set(operation.spec.indices) - {"cu_seqlens"}, np.dtype(np.int32))
        call = example(operation, sizes, BFLOAT16, indices | {"states": state_dtype}, headdim=64)
        assert set(operation.plan(call.layouts, call.options, H100).kernels) <= precompiled(BFLOAT16, 64, 128, (9, 0))
