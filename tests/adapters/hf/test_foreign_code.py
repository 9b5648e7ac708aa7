"""What someone else has wrapped, hooked or replaced still counts, and `report` says so."""

import functools
import inspect
import re
import types

import pytest
import torch
import transformers
from transformers.models.bamba import modeling_bamba
from transformers.models.mamba2 import modeling_mamba2

from ssdnumba import ArgumentError, PlatformError
from ssdnumba.ops.conv1d.plan import CONV1D
from ssdnumba.ops.mixer.plan import MIXER
from ssdnumba.ops.scan.plan import SSD
from ssdnumba_adapters import transformers as adapter
from ssdnumba_adapters._probe import verdict_on
from ssdnumba_adapters.transformers import self_check
from tests.adapters.hf.models import (
    TOLERANCE,
    batch_of,
    cache_name,
    distance,
    enabled,
    every_family,
    make_model,
    mixers,
    remembering,
)
from tests.adapters.hf.test_documents import alone, packed

pytestmark = pytest.mark.filterwarnings("ignore:ssdnumba, on transformers")


class Lora(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.change = torch.nn.Parameter(torch.randn_like(base.weight) / 8)

    def forward(self, x):
        return self.base(x) + x @ self.change.T


@every_family
@pytest.mark.parametrize("hooked", ["out_proj", "norm"])
def test_hooks_and_adapters_still_run(family, hooked):
    model = make_model(family, **{"mamba_rms_norm": True} if family == "FalconH1" else {})
    layer, hidden = mixers(model)[0].train(), torch.randn(2, 20, 32)
    layer.in_proj, layer.out_proj = Lora(layer.in_proj), Lora(layer.out_proj)
    getattr(layer, hooked).register_forward_hook(lambda module, inputs, output: 2 * output)

    def train():
        return torch.autograd.grad(layer(hidden).square().sum(), [layer.in_proj.change, layer.out_proj.change])

    want = train()
    with enabled() as counts:
        assert max(map(distance, train(), want)) <= TOLERANCE[torch.float32]
    assert all(counts[operation] == 1 for operation in ([CONV1D, SSD] if hooked == "norm" else [MIXER]))


def wrapping(owner, name, monkeypatch, change=lambda result: result + 1):
    """`functools.wraps` makes it look like the original. Returns its calls."""
    original, calls = getattr(owner, name), []

    @functools.wraps(original, updated=())
    def wrapper(*arguments, **keywords):
        calls.append(name)
        result = original(*arguments, **keywords)
        return (
            (change(result[0]), *result[1:])
            if isinstance(result, tuple)
            else result
            if result is None
            else change(result)
        )

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def prefill_and_step(model, cache=None):
    batch, name = batch_of("cpu", True, 12), cache_name("Mamba2")
    with torch.no_grad():
        first = model(**batch, use_cache=True, **{name: cache})
        step = model(batch["input_ids"][:, -1:], use_cache=True, **{name: first[name]})
    return torch.cat([first.logits, step.logits], 1)


def owners_of(model):
    layer = mixers(model)[0]
    return {
        "module": modeling_mamba2,
        "class": type(layer),
        "layer": layer,
        "norm": layer.norm,
        "norm class": type(layer.norm),
        "cache class": transformers.Cache,
    }


SKIPPED = [
    *(("module", name) for name in ("causal_conv1d_fn", "causal_conv1d_update", "apply_mask_to_padding_states")),
    *(("module", name) for name in ("mamba2_chunk_scan", "mamba2_selective_state_update")),
    *((owner, "forward") for owner in ("class", "layer", "norm", "norm class")),
    ("cache class", "update_conv_state"),
]


@pytest.mark.parametrize(("owner", "name"), SKIPPED)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wrapper_runs_as_often_and_gives_the_same(owner, name, when):
    model = make_model("Mamba2")
    with pytest.MonkeyPatch.context() as patch:
        expected_calls, want = wrapping(owners_of(model)[owner], name, patch), prefill_and_step(model)
    assert distance(prefill_and_step(model), want) > 10 * TOLERANCE[torch.float32]
    if when == "after":
        adapter.enable()
    with pytest.MonkeyPatch.context() as patch:
        calls, wrapper = wrapping(owners_of(model)[owner], name, patch), getattr(owners_of(model)[owner], name)
        adapter.enable()
        assert distance(prefill_and_step(model), want) <= TOLERANCE[torch.float32]
        assert calls == expected_calls
        adapter.disable()
        assert getattr(owners_of(model)[owner], name) is wrapper


@pytest.mark.parametrize(
    "change", ["global hook", "conv1d in a wrapper", "parametrised conv1d", "cache's class", "cache's method"]
)
def test_other_changes_count_too(change, request):
    model, make_cache = make_model("Mamba2"), lambda: None
    layer = mixers(model)[0]
    if change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, y: 2 * y if module is layer.norm else None
        )
        request.addfinalizer(hook.remove)
    elif change == "conv1d in a wrapper":
        inner, layer.conv1d = layer.conv1d, torch.nn.Module()
        layer.conv1d.weight, layer.conv1d.bias, layer.conv1d.kernel_size = inner.weight, inner.bias, inner.kernel_size
    elif change == "parametrised conv1d":
        torch.nn.utils.parametrize.register_parametrization(layer.conv1d, "weight", torch.nn.Tanh())
    else:

        def halve(self, state, *arguments, **keywords):
            return transformers.Cache.update_recurrent_state(self, state / 2, *arguments, **keywords)

        def make_cache():
            if change == "cache's class":
                return type(
                    "Halving", (transformers.DynamicCache,), {"update_recurrent_state": halve, "__module__": __name__}
                )(config=model.config)
            cache = transformers.DynamicCache(config=model.config)
            cache.update_recurrent_state = types.MethodType(halve, cache)
            return cache

    want = prefill_and_step(model, make_cache())
    with enabled() as counts:
        assert distance(prefill_and_step(model, make_cache()), want) <= TOLERANCE[torch.float32]
    assert counts[SSD] >= 1


@pytest.mark.filterwarnings("ignore:ssdnumba has no forward-mode")
def test_forward_mode_still_runs():
    layer, hidden = mixers(make_model("Mamba2"))[0], torch.randn(1, 9, 32)
    want = torch.func.jvp(layer, (hidden,), (hidden,))[1].detach()
    with enabled():
        assert distance(torch.func.jvp(layer, (hidden,), (hidden,))[1].detach(), want) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
def test_float64_on_a_gpu_still_runs_and_says_where():
    model, (_, batch) = make_model("Mamba2", "cuda", torch.float64).requires_grad_(False), packed("cuda")
    want = model(batch["input_ids"]).logits
    with enabled(), pytest.warns(UserWarning, match="no torch.float64 on cuda, so torch does"):
        assert distance(model(batch["input_ids"]).logits, want) <= TOLERANCE[torch.float32]
        with pytest.raises(ArgumentError, match="would mix"):
            model(**batch)


@pytest.mark.parametrize(
    ("owner", "name"), [("module", "mamba2_chunk_scan"), ("class", "forward"), ("norm", "forward")]
)
def test_documents_stay_apart_beneath_a_wrapper(owner, name, monkeypatch):
    model, (documents, batch) = remembering(make_model("Mamba2")), packed("cpu")
    want = alone(model, documents)
    with enabled():
        calls = wrapping(owners_of(model)[owner], name, monkeypatch, lambda result: result)
        assert distance(model(**batch).logits.detach(), want) <= TOLERANCE[torch.float32]
    assert calls


@pytest.mark.parametrize("way", ["wrapped first", "drops keywords"])
def test_documents_that_would_not_reach_our_scan_are_refused(way, monkeypatch):
    model, (_, batch) = make_model("Mamba2"), packed("cpu")
    want, forward = model(batch["input_ids"]).logits.detach(), type(mixers(model)[0]).forward
    if way == "wrapped first":
        wrapping(modeling_mamba2, "mamba2_chunk_scan", monkeypatch, lambda result: result)
    else:
        monkeypatch.setattr(type(mixers(model)[0]), "forward", lambda self, hidden, **_: forward(self, hidden))
    with enabled():
        with pytest.raises(
            ArgumentError, match="call that first" if way == "wrapped first" else "pass on all keywords"
        ):
            model(**batch)
        for one_document in ({"position_ids": torch.arange(want.shape[1])}, batch | {"tree_segment_parents": 0}):
            logits = model.backbone(**{"input_ids": batch["input_ids"]} | one_document).last_hidden_state
            assert distance(model.lm_head(logits).detach(), want) <= TOLERANCE[torch.float32]


@pytest.fixture
def unchecked():
    self_check._checked.cache_clear()
    yield
    adapter.disable()
    self_check._checked.cache_clear()


def as_if_upgraded(monkeypatch, owner, name, source):
    """With other code in the name of transformers itself. `theirs` is what it had."""
    names = {"__name__": modeling_bamba.__name__, "theirs": getattr(owner, name)}
    function = eval(source, names)
    monkeypatch.setattr(
        owner,
        name,
        functools.wraps(names["theirs"], updated=())(function) if inspect.isfunction(names["theirs"]) else function,
    )


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("owner", "source"),
    [
        ("BambaRMSNormGated", "lambda self, y, gate: theirs(self, y, gate) + 0.01"),
        ("BambaMixer", "lambda self, *a, **k: theirs(self, *a, **k) * (1.1 if self.training else 1)"),
        ("BambaMixer", "lambda self, *a, **k: theirs(self, *a, **k) * (1 if self.layer_norm_epsilon < 0.1 else 1.1)"),
    ],
)
def test_a_release_with_other_arithmetic_keeps_its_own_code(owner, source, monkeypatch):
    as_if_upgraded(monkeypatch, getattr(modeling_bamba, owner), "forward", source)
    model, batch = make_model("Bamba").train(), batch_of("cpu", False)
    want = model(**batch).logits.detach()
    with (
        pytest.warns(UserWarning, match="layers of Bamba run their own code: one fused call gives other"),
        enabled() as counts,
    ):
        assert distance(model(**batch).logits.detach(), want) <= TOLERANCE[torch.float32]
        make_model("Mamba2")(**batch)
    assert counts == {CONV1D: 1, SSD: 1, MIXER: 2}
    assert re.match(r"enable\(\) works in part:\n.*layers of Bamba", verdict_on("transformers"))


@pytest.mark.usefixtures("unchecked")
def test_a_release_whose_attention_ignores_our_masks_refuses_documents(monkeypatch):
    source = "lambda self, *a, attention_mask=None, **k: theirs(self, *a, **k)"
    as_if_upgraded(monkeypatch, modeling_bamba.BambaAttention, "forward", source)
    with enabled(), pytest.raises(ArgumentError, match="would mix them in attention"):
        make_model("Bamba")(**packed("cpu")[1])


@pytest.mark.usefixtures("unchecked")
def test_it_is_an_error_if_no_family_passes(monkeypatch):
    monkeypatch.setattr(self_check, "TOLERANCE", -1)
    with pytest.raises(PlatformError, match="our causal_conv1d_fn gives other results"):
        adapter.enable()
    assert verdict_on("transformers").startswith("the adapter fails")


@pytest.mark.usefixtures("unchecked")
@pytest.mark.filterwarnings("error:ssdnumba")
def test_every_family_passes_whatever_the_callers_settings_and_leaves_them_alone():
    before = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        adapter.enable()
    assert torch.equal(torch.get_rng_state(), before)
    assert [(each.obstacle, each.attention_takes_masks) for each in self_check.ENABLED.values()] == [(None, True)] * 6
    assert all(each.blocks for each in self_check.ENABLED.values())


def test_disable_restores_everything_however_often_it_was_enabled():
    owners = [getattr(modeling_mamba2, f"Mamba2{name}") for name in ("Mixer", "Model", "ForCausalLM")]
    owners += [modeling_mamba2, transformers.Cache, modeling_mamba2.Mamba2Block, modeling_mamba2.Mamba2RMSNorm]
    adapter.disable()
    before = [dict(vars(owner)) for owner in owners]
    adapter.enable()
    adapter.enable()
    assert modeling_mamba2.mamba2_chunk_scan is not before[3]["mamba2_chunk_scan"]
    adapter.disable()
    adapter.disable()
    assert [dict(vars(owner)) for owner in owners] == before


def test_the_report():
    model = make_model("Mamba2")
    assert adapter.report(model).rows[1] == ("backbone.layers.0.mixer", "not at all", "enable() has not been called")
    mixers(model)[1].norm.register_forward_hook(lambda *_: None)
    model.backbone.norm_f.register_forward_hook(lambda *_: None)
    with enabled():
        found = adapter.report(model)
    assert {name.removeprefix("backbone."): on_kernels for name, on_kernels, _ in found.rows} == {
        "layers.0.norm": "wholly", "layers.0.mixer": "wholly", "layers.0.mixer.norm": "wholly",
        "layers.1.norm": "wholly", "layers.1.mixer": "in part", "layers.1.mixer.norm": "not at all",
        "norm_f": "in part",
    }  # fmt: skip
    assert re.search(r"layers\.1\.mixer +1 +in part +.*norm has been wrapped, hooked", str(found))
    assert re.search(r"layers\.\*\.norm +2 +wholly", str(found))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_report_says_where_the_norm_differs_from_mamba_ssms(groups):
    model = make_model("Mamba2", n_groups=groups)
    with enabled():
        notes = adapter.report(model).notes
    differs = groups > 1 and not hasattr(mixers(model)[0].norm, "group_size")
    assert ["over 64 channels" in note and "group of 32" in note for note in notes] == [True] * differs


def test_the_report_recognises_remote_code():
    layer = type(
        "Mixer", (torch.nn.Module,), {"__module__": "transformers_modules.some.modeling", "A_log": 0, "conv1d": 0}
    )()
    with enabled():
        ((_, on_kernels, why),) = adapter.report(torch.nn.Sequential(layer)).rows
    assert on_kernels == "not at all" and "trust_remote_code" in why
