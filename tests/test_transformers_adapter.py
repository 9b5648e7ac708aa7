"""Small random models of every family behave alike with and without `enable()`."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.bamba import modeling_bamba
from transformers.models.mamba2 import modeling_mamba2

from ssdnumba import PlatformError
from ssdnumba.ops import call
from ssdnumba.ops.backward import BACKWARD
from ssdnumba.ops.ssd import FORWARD
from ssdnumba.ops.step import STEP
from ssdnumba_adapters import transformers as adapter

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


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def make_model(family, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family])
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
    assert counts == {FORWARD: len(mixers(model)), BACKWARD: len(mixers(model))}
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

    # The same weights in float32: in bfloat16 the fallback's own step is up to 10% off that.
    want = generate(make_model(family, device, dtype).float())
    with enabled() as counts:
        got = generate(model := make_model(family, device, dtype))
    assert counts == {FORWARD: len(mixers(model)), STEP: 5 * len(mixers(model))}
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
    name, cache, parts = "cache_params" if family == "Mamba2" else "past_key_values", None, []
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
    assert distance(mixer(hidden, seq_idx=seq_idx).detach(), want) > 0.1  # the fallback leaks
    with enabled():
        assert distance(mixer(hidden, seq_idx=seq_idx).detach(), want) <= TOLERANCE[dtype]


def test_seq_idx_reaches_the_layers_from_the_model():
    model, ids = make_model("Mamba2").backbone, batch_of("cpu", False)["input_ids"]
    seq_idx = (torch.arange(75) >= 30).int().expand(2, -1)
    with enabled(), torch.no_grad():
        assert (
            distance(model(ids, seq_idx=seq_idx).last_hidden_state[:, 30:], model(ids[:, 30:]).last_hidden_state) < 2e-4
        )


@every_family
def test_these_models_notice_a_wrong_scan(family):
    model, batch, right = make_model(family), batch_of("cpu", False), adapter.mamba_chunk_scan_combined
    with torch.no_grad():
        want = model(**batch).logits
        with (
            enabled(),
            mock.patch.object(
                adapter, "mamba_chunk_scan_combined", lambda x, dt, A, B, C, *r, **k: right(x, dt, A, C, B, *r, **k)
            ),
        ):
            assert distance(model(**batch).logits, want) > 2 * TOLERANCE[torch.bfloat16]


def test_disable_restores_everything_however_often_it_was_enabled():
    before = dict(vars(modeling_mamba2))
    adapter.enable()
    adapter.enable()
    assert modeling_mamba2.mamba2_chunk_scan is not before["mamba2_chunk_scan"]
    adapter.disable()
    adapter.disable()
    assert vars(modeling_mamba2) == before


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (modeling_bamba, "mamba2_chunk_scan", None),
        (modeling_bamba, "mamba2_chunk_scan", lambda x, B: x),
        (modeling_bamba.BambaMixer, "forward", lambda x: x),
    ],
)
def test_an_unknown_layout_is_an_error_and_changes_nothing(owner, name, value, monkeypatch):
    before = modeling_mamba2.mamba2_chunk_scan
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(PlatformError, match=r"layout of bamba.*mamba2_chunk_scan"):
        adapter.enable()
    assert modeling_mamba2.mamba2_chunk_scan is before
