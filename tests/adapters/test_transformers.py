"""Small random models of every family behave alike with and without `enable()`."""

import contextlib
import inspect
import re
import sys
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.bamba import modeling_bamba
from transformers.models.mamba2 import modeling_mamba2

from ssdnumba import PlatformError
from ssdnumba.ops.conv1d.plan import CONV1D
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD, MIXER_STEP
from ssdnumba.ops.scan.plan import SSD
from ssdnumba.plan.builder import Builder
from ssdnumba.runtime import call
from ssdnumba_adapters import _layer
from ssdnumba_adapters import transformers as adapter
from ssdnumba_adapters._probe import verdict_on

COMMON = {"vocab_size": 64, "hidden_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
HYBRID = COMMON | {"num_hidden_layers": 2, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
CONFIGS = {
    "Mamba2": COMMON
    | {"num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    "Bamba": HYBRID | MAMBA | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": HYBRID
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "FalconH1": HYBRID | MAMBA | {"mamba_d_ssm": 64},
    "Zamba2": HYBRID
    | {
        "n_mamba_heads": 4,
        "mamba_ngroups": 2,
        "mamba_d_state": 16,
        "chunk_size": 16,
        "layers_block_type": ["mamba", "hybrid"],
    },
    "NemotronH": HYBRID
    | {
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
}
# A model picks its kernels on import, so that comes before another test can make mamba-ssm's available.
MODELS = {family: getattr(transformers, f"{family}ForCausalLM") for family in CONFIGS}
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 5e-2}  # relative L2 over a whole model; a wrong scan gives over 0.1

every_family = pytest.mark.parametrize("family", CONFIGS)
everywhere = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE)],
    ids=str,
)


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


HAS_KERNELS = "kernels" in sys.modules  # whose wrappers break the graph
CACHE = "cache" if "cache" in inspect.signature(modeling_mamba2.Mamba2Model.forward).parameters else None


def cache_name(family):
    return CACHE or ("cache_params" if family == "Mamba2" else "past_key_values")


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def make_model(family, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = MODELS[family].config_class(**CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for mixer in mixers(model):  # with the default weights a wrong scan hardly moves the logits
        for name, parameter in mixer.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.3)
    return model.to(device, dtype).eval()


@contextlib.contextmanager
def enabled():
    """Yields how often each of our operations ran."""
    counts, real = Counter(), call.run_in

    def counting(framework, operation, *rest):
        counts[operation] += 1
        return real(framework, operation, *rest)

    adapter.enable()
    try:
        with mock.patch.object(call, "run_in", counting):
            yield counts
    finally:
        adapter.disable()


def batch_of(device, padded, tokens=75):
    ids = torch.randint(2, 64, (2, tokens), generator=torch.Generator().manual_seed(1)).to(device)
    mask = torch.ones_like(ids)
    mask[0, : 9 * padded] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def joined(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def distance(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


@every_family
@everywhere
@pytest.mark.parametrize("padded", [False, True])
def test_logits_and_parameter_gradients(family, device, dtype, padded):
    model, batch = make_model(family, device, dtype).train(), batch_of(device, padded)

    def train():
        model.zero_grad()
        logits = model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
        logits.float().logsumexp(-1).sum().backward()
        return logits.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    want_logits, want = train()
    with enabled() as counts:
        logits, gradients = train()
    assert counts == {MIXER: len(mixers(model)), MIXER_BACKWARD: len(mixers(model))}
    assert distance(logits, want_logits) <= TOLERANCE[dtype]
    assert gradients.keys() == want.keys()
    if dtype == torch.float32:
        assert max(distance(gradients[name], want[name]) for name in want) <= 5 * TOLERANCE[dtype]
        return
    # How far bfloat16 moves the gradients differs twentyfold between the families, so measure it.
    ours, fallback = joined(gradients), joined(want)
    model.float()
    exact = joined(train()[1])
    assert distance(ours, exact) <= 1.5 * distance(fallback, exact)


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
@everywhere
@pytest.mark.parametrize("training", [False, True])
def test_a_packed_batch_gives_separate_calls(family, device, dtype, training):
    mixer, lengths = mixers(make_model(family, device, dtype))[0].train(training), [2, 40, 1, 32]
    hidden = torch.randn(2, sum(lengths), 32, device=device, dtype=dtype)
    seq_idx = torch.arange(4).repeat_interleave(torch.tensor(lengths)).expand(2, -1).int().to(device)
    want = torch.cat([mixer(part) for part in hidden.split(lengths, 1)], 1).detach()
    assert distance(mixer(hidden).detach(), want) > 0.1
    with enabled():
        assert distance(mixer(hidden, seq_idx=seq_idx).detach(), want) <= TOLERANCE[dtype]


LENGTHS = [20, 1, 2, 40, 2]
COLLATORS = {
    "position_ids": {},
    "both": {"return_seq_idx": True},
    "seq_idx": {"return_seq_idx": True, "return_position_ids": False},
    "cu_seq_lens_q": {"return_flash_attn_kwargs": True, "return_position_ids": False},
}


def without_attention(model):
    """Whether attention keeps documents apart is not ours to decide."""
    for name, parameter in model.named_parameters():
        if "o_proj" in name:
            parameter.detach().zero_()
    return model


def packed(device, marker="position_ids"):
    documents = batch_of("cpu", False, sum(LENGTHS))["input_ids"][0].split(LENGTHS)
    batch = transformers.DataCollatorWithFlattening(**COLLATORS[marker])([{"input_ids": d.tolist()} for d in documents])
    del batch["labels"]
    on_device = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    return [document[None].to(device) for document in documents], on_device


@every_family
@everywhere
@pytest.mark.parametrize("marker", COLLATORS)
def test_each_marker_separates_documents_in_a_checkpointed_model(family, device, dtype, marker):
    model, (documents, batch) = without_attention(make_model(family, device, dtype)).train(), packed(device, marker)

    def train(*batches):
        model.zero_grad()
        logits = torch.cat([model(**batch, use_cache=False).logits for batch in batches], 1)
        logits.float().logsumexp(-1).sum().backward()
        return logits.detach(), torch.cat([mixer.in_proj.weight.grad for mixer in mixers(model)])

    with enabled():
        want, mixed = train(*({"input_ids": ids} for ids in documents)), train({"input_ids": batch["input_ids"]})
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable()
        got = train(batch)
    assert distance(mixed[0], want[0]) > 2 * TOLERANCE[torch.bfloat16]
    assert distance(got[0], want[0]) <= TOLERANCE[dtype]
    assert distance(got[1], want[1]) <= 5 * TOLERANCE[dtype]


@every_family
def test_decoding_continues_only_the_last_document(family):
    model, (documents, batch) = without_attention(make_model(family)), packed("cpu")
    name, token = cache_name(family), torch.tensor([[7]])
    with enabled(), torch.no_grad():
        cache = model(**batch, use_cache=True)[name]
        got = model(token, use_cache=True, **{name: cache}).logits
        assert distance(got, model(torch.cat([documents[-1], token], 1)).logits[:, -1:]) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("way", ["broken causal-conv1d", "bound earlier", "forward", "compiled"])
def test_documents_stay_apart_however_the_model_is_called(way, tmp_path, monkeypatch):
    model, (documents, batch) = make_model("Mamba2"), packed("cpu")
    want = torch.cat([model(ids).logits for ids in documents], 1).detach()
    if way == "broken causal-conv1d":
        (tmp_path / "causal_conv1d.py").write_text("raise ImportError('undefined symbol')")
        monkeypatch.syspath_prepend(tmp_path)
    if way == "bound earlier":  # as accelerate's hooks do
        model.forward, model.backbone.forward = model.forward, model.backbone.forward
    with enabled(), torch.no_grad():
        function = {
            "forward": model.forward,
            "compiled": torch.compile(model, backend="eager", fullgraph=not HAS_KERNELS),
        }.get(way, model)
        assert distance(function(**batch, use_cache=False).logits, want) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
def test_markers_make_the_host_wait_for_nothing():
    model, (_, batch) = make_model("Mamba2", "cuda"), packed("cuda")
    with enabled(), torch.no_grad():
        want = model(**batch, use_cache=False).logits
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a wait would be an error here
            got = model(**batch, use_cache=False).logits
    graph.replay()
    assert torch.equal(got, want)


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


def test_a_layer_with_unknown_arithmetic_keeps_its_own_code(monkeypatch):
    monkeypatch.setattr(_layer, "_OF_A_LAYER", _layer._OF_A_LAYER - {"mup_vector"})
    with pytest.warns(UserWarning, match="falcon_h1.*mup_vector"), enabled() as counts:
        make_model("FalconH1")(**batch_of("cpu", False))
    assert counts == {CONV1D: 2, SSD: 2}


def test_disable_restores_everything_however_often_it_was_enabled():
    owners = (
        modeling_mamba2,
        modeling_mamba2.Mamba2Mixer,
        modeling_mamba2.Mamba2Model,
        modeling_mamba2.Mamba2ForCausalLM,
    )
    before = [dict(vars(owner)) for owner in owners]
    adapter.enable()
    adapter.enable()
    assert modeling_mamba2.mamba2_chunk_scan is not before[0]["mamba2_chunk_scan"]
    adapter.disable()
    adapter.disable()
    assert [dict(vars(owner)) for owner in owners] == before


@pytest.mark.parametrize("value", [None, lambda x, B: x])
def test_a_family_that_changed_is_left_alone_and_disables_no_other(value, monkeypatch):
    monkeypatch.setattr(modeling_bamba, "mamba2_chunk_scan", value)
    before = dict(vars(modeling_bamba))
    with pytest.warns(UserWarning, match=r"layout of bamba.*mamba2_chunk_scan"), enabled() as counts:
        assert vars(modeling_bamba) == before
        make_model("Mamba2")(**batch_of("cpu", False))
    assert counts[MIXER] == 2
    assert re.match(r"enable\(\) works in part:\n.*layout of bamba", verdict_on("transformers"))


def test_it_is_an_error_if_no_family_is_known(monkeypatch):
    monkeypatch.setitem(adapter._LEADING_PARAMETERS, "a_function_of_the_future", ())
    with pytest.raises(PlatformError, match="no layer calls a_function_of_the_future"):
        adapter.enable()
    assert re.match(r"the adapter fails: .*no layer calls a_function_of_the_future", verdict_on("transformers"))
