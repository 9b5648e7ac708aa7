"""The blocks' norms, casts and residual sums."""

import copy
import pickle
import types

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.bamba import modeling_bamba

from ssdnumba_adapters import transformers as adapter
from tests.adapters.hf.models import (
    HAS_KERNELS,
    TOLERANCE,
    batch_of,
    cache_name,
    distance,
    enabled,
    every_family,
    everywhere,
    joined,
    make_model,
    plain_norms,
)
from tests.adapters.hf.test_foreign_code import as_if_upgraded, unchecked, wrapping  # noqa: F401

CLOSE = TOLERANCE[torch.float32]


def trained(model, **options):
    """The output, and all gradients as one."""
    model.train().zero_grad()
    output = model(batch_of(model.device, False, 20)["input_ids"], use_cache=False, **options)
    output.logits.float().logsumexp(-1).sum().backward()
    return output, joined({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def assert_trains_alike(got, want):
    assert distance(got[0].logits.detach(), want[0].logits.detach()) <= CLOSE
    assert distance(got[1], want[1]) <= CLOSE


def by_name(counts):
    return {operation.spec.name: count for operation, count in counts.items()}


@every_family
@everywhere
def test_every_norm_is_ours_and_takes_the_sum_before_it(family, device, dtype):
    model = make_model(family, device, dtype)
    with enabled(of_norms=True) as counts, torch.no_grad():
        model(**batch_of(device, False, 20))
        assert {row.on_kernels for row in adapter.report(model).rows} == {"wholly"}
    without_a_sum = 4 if family == "Zamba2" else 1  # its hybrid block takes and gives tensors
    assert by_name(counts) == {"rmsnorm": without_a_sum, "add_rmsnorm": len(plain_norms(model)) - without_a_sum}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.append(operator._opname)
        return operator(*arguments, **keywords or {})


def test_a_bfloat16_model_casts_its_residual_once_and_torch_adds_nothing():
    model = make_model("Mamba2", dtype=torch.bfloat16, num_hidden_layers=4).backbone
    with enabled(), torch.no_grad(), Recorder() as recorder:
        model(torch.ones(1, 3, dtype=torch.int64), use_cache=False)
    assert [recorder.names.count(name) for name in ("_to_copy", "add", "exp")] == [1, 0, 0]


@every_family
@everywhere
def test_hidden_states(family, device, dtype):
    model = make_model(family, device, dtype)
    want = trained(model, output_hidden_states=True)[0].hidden_states
    with enabled():
        got = trained(make_model(family, device, dtype), output_hidden_states=True)[0].hidden_states
    for ours, theirs in zip(got, want, strict=True):
        assert (type(ours), ours.dtype) == (torch.Tensor, theirs.dtype)
        assert distance(ours.detach(), theirs.detach()) <= TOLERANCE[dtype]


@every_family
@pytest.mark.parametrize("where", ["block", "before a block", "norm", "before a norm", "before the last norm"])
def test_a_hook_sees_and_changes_the_same_tensor(family, where):
    model, seen = make_model(family), []

    def halve(_, inputs, output=None):
        found = inputs if output is None else output
        first = found[0] if isinstance(found, tuple) else found
        seen.append(first.detach())
        return (first / 2, *found[1:]) if isinstance(found, tuple) else first / 2

    blocks, norms = model.base_model.layers, plain_norms(model)
    module = {"block": blocks[0], "before a block": blocks[1], "before the last norm": norms[-1]}.get(where, norms[1])
    (module.register_forward_pre_hook if "before" in where else module.register_forward_hook)(halve)
    want = trained(model)
    with enabled():
        assert_trains_alike(trained(model), want)
    assert distance(*seen) <= CLOSE


@pytest.mark.parametrize("owner", ["norm", "norm class", "block", "block class"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wrapper_gets_tensors(owner, when):
    model = make_model("Bamba")
    module = model.model.layers[0] if "block" in owner else model.model.layers[1].input_layernorm
    wrapped = type(module) if "class" in owner else module
    with pytest.MonkeyPatch.context() as patch:
        wrapping(wrapped, "forward", patch, torch.tanh)
        want = trained(model)
    if when == "after":
        adapter.enable()
    with pytest.MonkeyPatch.context() as patch:
        wrapping(wrapped, "forward", patch, torch.tanh)
        adapter.enable()
        assert_trains_alike(trained(model), want)


def test_another_librarys_norm_is_left_alone():
    model = make_model("Mamba2")
    for norm in plain_norms(model):
        norm.forward = types.MethodType(lambda self, hidden: self.weight * torch.tanh(hidden), norm)
    want = trained(model)
    with enabled(of_norms=True) as counts:
        assert_trains_alike(trained(model), want)
        assert adapter.report(model).rows[0] == (
            "backbone.layers.0.norm",
            "not at all",
            "its forward has been replaced",
        )
    assert not counts


@every_family
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(family, use_reentrant):
    model = make_model(family)
    want = trained(model)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with enabled():
        assert_trains_alike(trained(model), want)


@pytest.mark.parametrize("family", ["Mamba2", "Bamba"])
def test_fsdp(family, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    want = trained(make_model(family))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model, mesh = make_model(family), init_device_mesh("cpu", (1,))
        for module in (*model.base_model.layers, model):
            fully_shard(module, mesh=mesh)
        with enabled(of_norms=True) as counts:
            output, gradients = trained(model)
        assert_trains_alike((output, gradients.full_tensor()), want)
        assert counts.total() == 2 * len(plain_norms(model))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("family", ["Mamba2", "NemotronH", "Bamba"])
@pytest.mark.parametrize("way", ["autocast", "float32 norms", "no float32 residual"])
def test_mixed_dtypes(family, way):
    model = make_model(
        family, dtype=torch.float32 if way == "autocast" else torch.bfloat16, residual_in_fp32="no" not in way
    )
    if way == "float32 norms":
        plain_norms(model)[-1].float()

    def hidden():
        with torch.autocast("cpu", enabled=way == "autocast"):
            return model.base_model(**batch_of("cpu", False, 20)).last_hidden_state.detach()

    want = hidden()
    with enabled():
        got = hidden()
    assert got.dtype == want.dtype
    assert distance(got, want) <= TOLERANCE[torch.bfloat16]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("owner", "source", "on_kernels"),
    [
        ("BambaRMSNorm", "lambda self, hidden: theirs(self, hidden) + 0.01", "not at all"),
        ("BambaDecoderLayer", "lambda self, hidden, **k: theirs(self, hidden.clamp(-1, 1), **k)", "in part"),
    ],
)
def test_a_release_that_does_more_keeps_its_own_code(owner, source, on_kernels, monkeypatch):
    as_if_upgraded(monkeypatch, getattr(modeling_bamba, owner), "forward", source)
    model = make_model("Bamba")
    want = trained(model)
    with enabled():
        assert_trains_alike(trained(model), want)
        assert adapter.report(model).rows[-1].on_kernels == on_kernels


@pytest.mark.skipif(HAS_KERNELS, reason="its wrappers break the graph")
@pytest.mark.parametrize("way", ["in place", "wrapped"])
@pytest.mark.parametrize("family", ["Mamba2", "NemotronH"])
@torch.no_grad()
def test_compiled_blocks_share_their_code_with_a_cache(way, family):
    torch.compiler.reset()
    layers = {"num_hidden_layers": 6} | (
        {} if family == "Mamba2" else {"layers_block_type": ["mamba"] * 6 + ["attention"]}
    )
    model, ids, counter = make_model(family, **layers), batch_of("cpu", False, 12)["input_ids"], CompileCounter()
    want, blocks, name = model(ids).logits, model.base_model.layers, cache_name(family)
    for index in range(6):
        if way == "wrapped":
            blocks[index] = torch.compile(blocks[index], backend=counter, fullgraph=True)
        else:
            blocks[index].compile(backend=counter, fullgraph=True)
    with enabled():
        for _ in range(2):
            first = model(ids[:, :10], use_cache=True)
            steps = [model(ids[:, [at]], use_cache=True, **{name: first[name]}).logits for at in (10, 11)]
            assert distance(torch.cat([first.logits, *steps], 1), want) <= CLOSE
    assert counter.frame_count == 4  # the first block and the others, in the prefill and in a step
    mixer = next(each for each in model.modules() if hasattr(each, "A_log"))
    assert b"ssdnumba_adapters" not in pickle.dumps(copy.deepcopy(mixer))
