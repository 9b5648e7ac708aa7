import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import ssdnumba
from benchmarks.cases import Case
from ssdnumba import ArgumentError, ArgumentTypeError, SSDError
from ssdnumba_adapters import torch as adapter
from ssdnumba_adapters.torch import ssd, ssd_step
from tests.harness import every_backend, gpu_backends
from tests.torch_inputs import SCHEDULES, assert_equal, device_of, keep_gpu_busy, leaves_of, torch_inputs


def with_state(inputs, rows=None):
    x = inputs["x"]
    return inputs | {"initial_state": torch.randn(rows or len(x), *x.shape[2:], inputs["B"].shape[3], device=x.device)}


def loss_of(inputs, scan=ssd, **options):
    y, state = scan(**inputs, dt_softplus=True, **options)
    return (y * y.detach()).sum(dtype=torch.float32) + state.sum()


def gradients_of(inputs, loss=loss_of, **options):
    leaves = leaves_of(inputs)
    return torch.autograd.grad(loss(leaves, **options), list(leaves.values()))


@every_backend
def test_autograd_gives_the_gradients_of_the_core(backend):
    inputs = with_state(torch_inputs(backend, 2, 150, 4))
    y, state = ssdnumba.ssd(**inputs, dt_softplus=True, backend=backend)
    expected = ssdnumba.ssd_backward(
        y, **inputs, dfinal_state=torch.ones_like(state), dt_softplus=True, backend=backend
    )
    assert_equal(gradients_of(inputs, backend=backend), [getattr(expected, name) for name in inputs])


@pytest.mark.parametrize("way", ["saving", "snapshots", "compiled"])
def test_every_operator_of_the_scan_differentiates_log_decay(way):
    inputs = torch_inputs("cpu", 1, 70, 2, headdim=8, dstate=8)
    inputs["log_decay"] = -torch.rand(1, 70, 2) / 10
    scan = {
        "saving": lambda **given: ssd(**given, save_states=True),
        "snapshots": lambda **given: adapter.ssd_snapshots(**given, snapshot_offsets=torch.tensor([0, 9, 70]))[:2],
        "compiled": torch.compile(ssd, backend="aot_eager", fullgraph=True),
    }[way]
    expected = gradients_of(inputs)
    assert expected[-1][:, 1:].ne(0).all()
    assert_equal(gradients_of(inputs, scan=scan), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("skip_shape", [(2,), (2, 3)])
@pytest.mark.parametrize("has_log_decay", [False, True])
def test_gradcheck(packed, skip_shape, has_log_decay):
    inputs = with_state(torch_inputs("cpu", 1, 70, 2, headdim=3, dstate=2), 3 if packed else 1) | {
        "D": torch.randn(skip_shape)
    }
    inputs |= {"log_decay": -torch.rand(1, 70, 2) / 10} if has_log_decay else {}
    leaves = leaves_of({name: tensor.double() for name, tensor in inputs.items()})
    options = {"dt_softplus": True, "cu_seqlens": [0, 2, 2, 68] if packed else None}

    def scan(*tensors):
        return ssd(**dict(zip(leaves, tensors, strict=True)), **options)

    assert torch.autograd.gradcheck(scan, tuple(leaves.values()), fast_mode=True)


@every_backend
def test_compiles_once_for_all_lengths(backend):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda inputs: ssd(**inputs, dt_softplus=True, backend=backend), backend=counter, fullgraph=True
    )

    def scan(dt_softplus, **inputs):
        for name in ("x", "dt", "B", "C", "z"):
            torch._dynamo.mark_dynamic(inputs[name], 1)
        return compiled(inputs)

    for seqlen in (70, 129, 300):
        inputs = torch_inputs(backend, 2, seqlen, 4)
        assert_equal(gradients_of(inputs, scan=scan), gradients_of(inputs, backend=backend))
    assert counter.frame_count == 1


@every_backend
def test_a_prefill_and_a_step_on_a_pool_compile(backend):
    inputs = with_state(torch_inputs(backend, 2, 20, 4), 3)
    pool, rows = inputs.pop("initial_state"), torch.tensor([2, 0], device=device_of(backend))
    token = {name: tensor[:, 0] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}

    def serve(pool, scan=ssd, step=ssd_step):
        y, _ = scan(**inputs, initial_state=pool, final_state=pool, state_indices=rows, backend=backend)
        return y, step(pool, **token, state_indices=rows), pool

    expected = serve(pool.clone(), ssdnumba.ssd, ssdnumba.ssd_step)
    assert_equal(serve(pool.clone()), expected)
    assert_equal(torch.compile(serve, backend="aot_eager", fullgraph=True)(pool.clone()), expected)


@every_backend
def test_autocast_rounds_the_operands_and_not_the_decay(backend):
    inputs = torch_inputs(backend, 1, 100, 2, dtype=torch.float32)
    rounded = inputs | {name: inputs[name].bfloat16() for name in ("x", "B", "C", "z")}
    with torch.autocast(device_of(backend), torch.bfloat16):
        assert_equal(ssd(**inputs, backend=backend), ssdnumba.ssd(**rounded, backend=backend))
        gradients = gradients_of(inputs, backend=backend)
    assert_equal(gradients, [gradient.float() for gradient in gradients_of(rounded, backend=backend)])


@every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    inputs = torch_inputs(backend, 1, 100, 2)
    leaves = leaves_of(inputs)
    checkpoint(
        lambda *values: loss_of(dict(zip(leaves, values, strict=True)), backend=backend),
        *leaves.values(),
        use_reentrant=reentrant,
    ).backward()
    assert_equal([leaf.grad for leaf in leaves.values()], gradients_of(inputs, backend=backend))


@gpu_backends
def test_training_in_a_cuda_graph(backend):
    inputs, graph = torch_inputs(backend, *SCHEDULES["stream-K"]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = gradients_of(inputs, backend=backend)
    inputs["x"].normal_()
    graph.replay()
    assert_equal(gradients, gradients_of(inputs, backend=backend))


@gpu_backends
@pytest.mark.parametrize("sizes", SCHEDULES.values(), ids=SCHEDULES)
def test_twenty_runs_give_the_same_bits(backend, sizes):
    inputs = with_state(torch_inputs(backend, *sizes))
    expected = gradients_of(inputs, backend=backend)
    for _ in range(20):
        keep_gpu_busy()
        assert_equal(gradients_of(inputs, backend=backend), expected)


@every_backend
@pytest.mark.parametrize("output", [0, 1])
def test_one_input_and_the_sum_of_one_output(backend, output):
    inputs = torch_inputs(backend, 1, 100, 2)
    B = inputs["B"].clone().requires_grad_()
    results = ssd(**inputs | {"B": B}, backend=backend)
    results[output].sum().backward()
    dy, dfinal_state = torch.full_like(results[0], 1 - output), torch.ones_like(results[1]) if output else None
    assert torch.equal(B.grad, ssdnumba.ssd_backward(dy, **inputs, dfinal_state=dfinal_state, backend=backend).B)


@every_backend
@pytest.mark.parametrize("writer", ["torch", "ssd", "ssd_step"])
def test_an_initial_state_that_is_overwritten_before_the_backward(backend, writer):
    inputs = with_state(torch_inputs(backend, 1, 10, 2))
    state, token = (
        inputs["initial_state"],
        {name: t[:, 0] if t.ndim > 1 else t for name, t in inputs.items() if name != "initial_state"},
    )
    loss = loss_of(inputs | {"x": inputs["x"].clone().requires_grad_()}, backend=backend)
    {
        "torch": state.zero_,
        "ssd": lambda: ssd(**inputs, final_state=state),
        "ssd_step": lambda: ssd_step(state, **token),
    }[writer]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_a_pool_is_differentiable():
    inputs = with_state(torch_inputs("cpu", 3, 10, 2), 4)
    pool = inputs["initial_state"]
    *_, dpool = gradients_of(inputs, initial_state_indices=[2, -1, 0])
    *_, drows = gradients_of(inputs | {"initial_state": torch.stack([pool[2], 0 * pool[0], pool[0]])})
    assert torch.equal(dpool, torch.stack([drows[2], 0 * pool[0], drows[0], 0 * pool[0]]))


def test_what_cannot_be_differentiated_says_so():
    leaves = leaves_of(torch_inputs("cpu", 1, 10, 2))
    (dx,) = torch.autograd.grad(loss_of(leaves), leaves["x"], create_graph=True)
    with pytest.raises(SSDError, match="no second derivative"):
        dx.sum().backward()
    with pytest.raises(ArgumentError, match="not differentiable"):
        ssd(**leaves, out=torch.empty_like(leaves["x"]))
    with pytest.raises(ArgumentError, match="ssd_step is not differentiable"):
        ssd_step(torch.zeros(1, 2, 64, 128), **{name: t[:, 0] if t.ndim > 1 else t for name, t in leaves.items()})


def test_bad_input_keeps_the_errors_of_the_core():
    inputs = torch_inputs("cpu", 1, 10, 2)
    with pytest.raises(ArgumentError, match="dt has shape"):
        ssd(**inputs | {"dt": inputs["dt"][:, 1:]})
    with pytest.raises(ArgumentTypeError, match="A is a ndarray"):
        ssd(**inputs | {"A": inputs["A"].numpy()})
    with pytest.raises(ArgumentError, match="initial_state_indices has shape"):
        ssd(**with_state(inputs, 3), initial_state_indices=[0, 1])


@every_backend
@pytest.mark.parametrize("module", [ssdnumba, adapter])
def test_an_empty_list_of_rows(backend, module):
    inputs, pool = torch_inputs(backend, 1, 10, 2), torch.ones(3, 2, 64, 128, device=device_of(backend))
    none = {"cu_seqlens": [0], "initial_state": pool, "backend": backend}
    assert not module.ssd(**inputs, **none, final_state=pool, state_indices=[])[0].any()
    assert module.ssd(**inputs, **none, initial_state_indices=[])[1].shape == (0, 2, 64, 128)
    token = {name: tensor[:0, 0] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}
    assert module.ssd_step(pool, **token, state_indices=[]).shape == (0, 2, 64)
    assert (pool == 1).all()


@pytest.mark.parametrize("wrong", [{"chunk_size": 1}, {"x": None}])
def test_an_unknown_or_repeated_argument_is_a_type_error(wrong):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        ssd(*list(torch_inputs("cpu", 1, 10, 2).values())[:5], **wrong)


@every_backend
@pytest.mark.parametrize("case", ["plain", "gated", "packed", "short"])
def test_saved_states_change_no_bit_of_two_backwards(backend, case):
    inputs = with_state(torch_inputs(backend, 1, 50 if case == "short" else 400, 4), 3 if case == "packed" else 1)
    inputs = {name: tensor for name, tensor in inputs.items() if name != "z" or case == "gated"}
    options = {"backend": backend, "cu_seqlens": [0, 150, 150, 390] if case == "packed" else None}
    leaves = leaves_of(inputs)
    loss = loss_of(leaves, **options, save_states=True)
    for _ in range(2):
        assert_equal(
            torch.autograd.grad(loss, list(leaves.values()), retain_graph=True), gradients_of(inputs, **options)
        )


@every_backend
@pytest.mark.parametrize("way", ["eager", "compiled", "checkpointed", "without a norm"])
def test_the_mixer_saves_states_too(backend, way):
    inputs = Case("", 2, 300, 4).mixer_inputs(0, device=device_of(backend))
    inputs = {name: tensor for name, tensor in inputs.items() if name != "norm_weight" or way != "without a norm"}

    def loss(leaves, save_states=True):
        y, _, state = adapter.mixer(**leaves, headdim=64, backend=backend, save_states=save_states)
        return (y * y.detach()).sum(dtype=torch.float32) + state.sum()

    ways = {
        "compiled": torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True),
        "checkpointed": lambda leaves: checkpoint(loss, leaves, use_reentrant=False),
    }
    assert_equal(gradients_of(inputs, ways.get(way, loss)), gradients_of(inputs, loss, save_states=False))


@every_backend
def test_checkpoints_drafts_and_the_flush_compile(backend):
    inputs, device = torch_inputs(backend, 2, 70, 2), device_of(backend)
    drafts = {name: tensor[:, :3] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}
    inputs["dt_softplus"] = drafts["dt_softplus"] = True
    rows, checkpoints, counts = torch.tensor([[0, 1], [2, 3], [1, 2]], device=device)

    def serve(pool, buffer):
        ssd(**inputs, final_state=pool, state_indices=rows, checkpoint_offsets=counts, checkpoint_indices=checkpoints)
        ssd_step(pool, **drafts, state_indices=checkpoints, buffer=buffer)
        y = ssd_step(pool, **drafts, state_indices=checkpoints, buffer=buffer, accepted=counts)
        adapter.ssd_flush(pool, buffer, inputs["A"], state_indices=checkpoints, accepted=counts)
        return y, pool

    pools = torch.zeros(2, 4, 2, 64, 128, device=device)
    buffers = [adapter.step_buffer(pool, 1, torch.bfloat16, 3) for pool in pools]
    compiled = torch.compile(serve, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(pools[0].clone(), buffers[0]), want := serve(pools[1], buffers[1]))
    assert want[1][2:].abs().sum() > 0


def test_it_imports_without_docstrings():
    result = subprocess.run(
        [sys.executable, "-OO", "-c", "import ssdnumba_adapters.torch"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
