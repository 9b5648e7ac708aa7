"""Small random models of every family behave alike with and without `enable()`."""

import statistics
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD, MIXER_STEP
from ssdnumba.ops.scan.plan import SSD
from ssdnumba.plan.builder import Builder
from ssdnumba.runtime import call
from ssdnumba_adapters.transformers import report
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
    mixers,
)


def train(model, batch):
    model.zero_grad()
    logits = model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
    logits.float().logsumexp(-1).sum().backward()
    return logits.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def error_ratio(family, batch, seed):
    """Of our bfloat16 gradients, to the model's own. That error differs twentyfold between the families."""
    model = make_model(family, batch["input_ids"].device, torch.bfloat16, seed=seed).train()
    own = joined(train(model, batch)[1])
    with enabled():
        ours = joined(train(model, batch)[1])
    exact = joined(train(model.float(), batch)[1])
    return distance(ours, exact) / distance(own, exact)


@every_family
@everywhere
@pytest.mark.parametrize("padded", [False, True])
def test_logits_and_parameter_gradients(family, device, dtype, padded):
    model, batch = make_model(family, device, dtype).train(), batch_of(device, padded)
    want_logits, want = train(model, batch)
    with enabled() as counts:
        logits, gradients = train(model, batch)
        assert {row.on_kernels for row in report(model).rows} == {"wholly"}  # a broken part would step aside
    assert counts == {MIXER: len(mixers(model)), MIXER_BACKWARD: len(mixers(model))}
    assert distance(logits, want_logits) <= TOLERANCE[dtype]
    assert gradients.keys() == want.keys()
    if dtype == torch.float32:
        assert max(distance(gradients[name], want[name]) for name in want) <= 5 * TOLERANCE[dtype]
    else:  # one model's ratio is anything from 0.2 to 1.9
        assert statistics.geometric_mean(error_ratio(family, batch, seed) for seed in range(8)) <= 1.5


@every_family
@everywhere
@pytest.mark.parametrize("padded", [False, True])
def test_greedy_generation(family, device, dtype, padded):
    def generate(model):
        return model.generate(
            **batch_of(device, padded, 20),
            max_new_tokens=6,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )

    # Against the same weights in float32, on the same projections. Zamba2's small groups magnify the rounding of
    # those alone to 6% of a step's logits, and the layer's own bfloat16 step is up to 10% off.
    model, exact, projections = make_model(family, device, dtype), make_model(family, device, dtype).float(), []
    for ours, theirs in zip(mixers(model), mixers(exact), strict=True):
        ours.in_proj.register_forward_hook(lambda module, inputs, output: projections.append(output))
        if dtype != torch.float32:
            theirs.in_proj.register_forward_hook(lambda *_: projections.pop(0).float())
    with enabled() as counts:
        got = generate(model)
    want = generate(exact)
    assert counts == {MIXER: len(mixers(model)), MIXER_STEP: 5 * len(mixers(model))}
    for step, (logits, expected) in enumerate(zip(got.logits, want.logits, strict=True)):
        assert distance(logits, expected) <= TOLERANCE[dtype]
        if not torch.equal(got.sequences[:, 20 + step], want.sequences[:, 20 + step]):
            assert dtype == torch.bfloat16  # a tie within rounding, after which the texts may part
            break


@every_family
@everywhere
@pytest.mark.parametrize("with_gradients", [False, True])
def test_cached_continuation(family, device, dtype, with_gradients):
    model, ids = make_model(family, device, dtype), batch_of(device, False)["input_ids"]
    name, cache, parts = cache_name(family), None, []
    with torch.set_grad_enabled(with_gradients):
        want = model(ids).logits.detach()
        with enabled() as counts:
            for part in ids.split([37, 1, 37], 1):
                output = model(part, use_cache=True, **{name: cache})
                cache = output[name]
                parts.append(output.logits.detach())
    assert counts.total() == 3 * len(mixers(model))
    assert distance(torch.cat(parts, 1), want) <= TOLERANCE[dtype]


@every_family
def test_these_models_notice_any_one_wrong_part(family, monkeypatch):
    """Each function that a plan calls on the CPU gives one result too large by a tenth, in turn."""
    parts, broken, real = set(), None, Builder.call_on_host

    def call_on_host(builder, function, operands, *constants):
        def maybe_wrong(*arguments):
            function(*arguments)
            parts.add(function)
            if function is broken:
                arguments[-1]["dx" if "dx" in operands else "out"][..., ::2] *= 1.1

        real(builder, maybe_wrong if operands.keys() & {"dx", "out"} else function, operands, *constants)

    monkeypatch.setattr(Builder, "call_on_host", call_on_host)
    monkeypatch.setattr(call, "_prepare", call._prepare.__wrapped__)
    monkeypatch.setattr(call, "_last", mock.MagicMock(get=lambda _, nothing: nothing))
    checks = test_logits_and_parameter_gradients, test_greedy_generation
    for check in checks:
        check(family, "cpu", torch.float32, padded=False)
    assert len(parts) >= 6
    for broken in list(parts):
        with pytest.raises(AssertionError):
            checks["step" in broken.__name__ or "decode" in broken.__module__](
                family, "cpu", torch.float32, padded=False
            )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("FalconH1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("FalconH1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
        ("FalconH1", {"ssm_in_multiplier": 0.7, "ssm_multipliers": [0.5, 0.8, 1.1, 1.4, 0.3]}),
        ("Mamba2", {"conv_kernel": 2, "use_conv_bias": False, "use_bias": True, "time_step_limit": (0.5, 0.9)}),
        ("Mamba2", {"conv_kernel": 5}),
        ("Mamba2", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:no kernel has width")
def test_other_configurations(family, changes):
    model, batch = make_model(family, **changes), batch_of("cpu", True)
    with torch.no_grad():
        want = model(**batch).logits
        with enabled() as counts:
            assert distance(model(**batch).logits, want) <= TOLERANCE[torch.float32]
    assert counts[SSD if len(changes) == 1 else MIXER] == 2


@pytest.mark.parametrize("family", ["Mamba2", "Bamba"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_training_and_decoding_with_a_static_cache(family, device):
    torch.compiler.reset()
    model, ids = make_model(family, device), batch_of(device, False, 12)["input_ids"]
    want, weight = model(ids, use_cache=False).logits, mixers(model)[0].conv1d.weight
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager", fullgraph=not HAS_KERNELS)
    cache = {cache_name(family): transformers.StaticCache(model.config, max_cache_len=12), "use_cache": True}
    with enabled() as counts:
        got = compiled(ids, use_cache=False).logits
        gradients = (torch.autograd.grad(logits.square().sum(), weight)[0] for logits in (got, want))
        assert distance(*gradients) <= 5 * TOLERANCE[torch.float32]
        with torch.no_grad():
            parts = [model(ids[:, :9], **cache).logits]
            for at in range(9, 12):
                parts.append(
                    compiled(
                        ids[:, at : at + 1].clone(), position_ids=torch.tensor([[at]], device=device), **cache
                    ).logits
                )
    assert counts[MIXER_STEP] == 3 * len(mixers(model))
    assert distance(torch.cat(parts, 1), want.detach()) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("family", ["Mamba2", "NemotronH"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_compiles_its_step_for_a_static_cache(family, device):
    torch.compiler.reset()
    model, graphs = make_model(family, device), []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    generate = partial(
        model.generate, **batch_of(device, True, 20), max_new_tokens=6, do_sample=False, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    config = transformers.CompileConfig(**{"backend": record, "mode": None} if device == "cpu" else {})
    config._compile_all_devices = True
    want = generate()
    with enabled():
        got = generate(cache_implementation="static", compile_config=config)
    assert distance(torch.stack(got.logits), torch.stack(want.logits)) <= TOLERANCE[torch.float32]
    assert device == "cuda" or "ssdnumba.mixer_step" in "".join(graphs)
