"""Marked documents stay apart in the whole model, or the call is refused."""

import functools
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from ssdnumba import ArgumentError
from tests.adapters.hf.models import (
    HAS_KERNELS,
    TOLERANCE,
    batch_of,
    cache_name,
    distance,
    enabled,
    every_family,
    everywhere,
    make_model,
    mixers,
    remembering,
)


@functools.cache
def model_of(family, device, attention):
    return remembering(make_model(family, device, attention=attention)).requires_grad_(False)


@st.composite
def rows_of(draw, tokens, is_padded):
    """Each token's document, and whether it is real. Padding may stand anywhere."""
    is_real = torch.tensor([not (is_padded and draw(st.integers(0, 3)) == 0) for _ in range(tokens)])
    is_real[draw(st.integers(0, tokens - 1))] = True
    starts = torch.tensor([draw(st.integers(0, 4)) == 0 for _ in range(tokens)]) & is_real & (is_real.cumsum(0) > 1)
    return starts.cumsum(0), is_real


def positions_of(documents, is_real, base, counts_padding):
    """Padding has position 0 or 1, whatever the base."""
    counted = (torch.ones_like(is_real) if counts_padding else is_real).cumsum(1)
    is_first = (documents[:, :, None] == documents[:, None]) & is_real[:, None]
    first = torch.where(is_first, counted[:, None], counted.max()).amin(2)
    return torch.where(is_real, counted - first + base, base // 2)


@every_family
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(data=st.data())
def test_every_document_gives_what_it_gives_alone(family, device, data):
    draw = data.draw
    model = model_of(family, device, draw(st.sampled_from(["eager", "sdpa"])))
    markers = draw(
        st.sets(st.sampled_from(["position_ids", "seq_idx", "cu_seq_lens_q", "blocks"]), min_size=1, max_size=2)
    )
    cache_kind, batch, tokens = (
        draw(st.sampled_from([None, "default", "static"])),
        draw(st.integers(1, 2)),
        draw(st.integers(2, 14)),
    )
    mask_kind = "4-D" if "blocks" in markers else draw(st.sampled_from([None, "2-D", "2-D", "dict"]))
    if mask_kind == "dict" and family == "Mamba2":
        mask_kind = "2-D"
    rows = [draw(rows_of(tokens, mask_kind in ("2-D", "dict"))) for _ in range(batch)]
    documents, is_real = map(torch.stack, zip(*rows, strict=True))
    edges = sorted({0, tokens, *draw(st.sets(st.integers(1, tokens - 1), max_size=3 if cache_kind else 0))})
    if any(stop - start == 1 and not is_real[:, start].all() for start, stop in pairwise(edges)):
        edges = [0, tokens]  # transformers does not mask a call of one token
    if markers == {"cu_seq_lens_q"} and len(edges) > 2:
        markers = markers | {"seq_idx"}  # offsets cannot say that a call's first token starts a document
    ids = torch.randint(2, 64, (batch, tokens), generator=torch.Generator().manual_seed(tokens))
    positions = torch.arange(tokens).expand(batch, -1)
    if "position_ids" in markers:
        positions = positions_of(documents, is_real, draw(st.sampled_from([0, 2])), draw(st.booleans()))

    def on_device(arguments):
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}

    want = torch.zeros(batch, tokens, 64, device=device)
    for row, number in {(at, int(each)) for at in range(batch) for each in documents[at, is_real[at]]}:
        real = ((documents[row] == number) & is_real[row]).nonzero()[:, 0]
        own = slice(row, row + 1), slice(real[0], real[-1] + 1)
        alone = {"input_ids": ids[own], "attention_mask": is_real[own].long(), "position_ids": positions[own]}
        want[own] = model(**on_device(alone), use_cache=False).logits

    cache, found = transformers.StaticCache(model.config, max_cache_len=16) if cache_kind == "static" else None, []
    with enabled():
        for start, stop in pairwise(edges):
            part, keys = documents[:, start:stop], 16 if cache_kind == "static" and family != "Mamba2" else stop
            call = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
            if "seq_idx" in markers:
                call["seq_idx"] = (7 * part % 3).int()
            if "cu_seq_lens_q" in markers:
                is_start = part.diff(prepend=part[:, :1] - 1).flatten() != 0
                call["cu_seq_lens_q"] = torch.cat([is_start.nonzero()[:, 0], torch.tensor([part.numel()])]).int()
            visible = (torch.arange(stop) <= torch.arange(start, stop)[:, None]) & is_real[:, None, :stop]
            visible = visible & (documents[:, None, :stop] == part[..., None]) if "blocks" in markers else visible
            square = torch.nn.functional.pad(visible, (0, keys - stop))[:, None].to(device)
            if model.config._attn_implementation == "eager":
                square = torch.where(square, 0, torch.finfo(torch.float32).min)
            call["attention_mask"] = {
                None: None,
                "2-D": is_real[:, :stop].long(),
                "4-D": square,
                "dict": {"full_attention": square, "linear_attention": is_real[:, start:stop].to(device)},
            }[mask_kind]
            output = model(**on_device(call), use_cache=cache_kind is not None, **{cache_name(family): cache})
            found.append(output.logits)
            cache = output.get(cache_name(family))
    assert distance(torch.cat(found, 1)[is_real], want[is_real]) <= TOLERANCE[torch.float32]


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
    model, (documents, batch) = make_model(family, device, dtype).train(), packed(device, marker)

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
    model, (documents, batch) = remembering(make_model(family)), packed("cpu")
    name, token = cache_name(family), torch.tensor([[7]])
    with enabled(), torch.no_grad():
        cache = model(**batch, use_cache=True)[name]
        got = model(token, position_ids=torch.tensor([[LENGTHS[-1]]]), use_cache=True, **{name: cache}).logits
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


def alone(model, documents):
    return torch.cat([model(ids, use_cache=False).logits for ids in documents], 1).detach()


@every_family
@pytest.mark.parametrize("cache", [None, "static"])
def test_padding_between_turns_starts_no_document(family, cache):
    model, batch = remembering(make_model(family)), batch_of("cpu", True, 20)
    batch["attention_mask"][1, 12:15] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    want = model.generate(**batch, **options, cache_implementation=cache).logits
    with enabled():
        got = model.generate(**batch, **options, cache_implementation=cache).logits
    assert distance(torch.stack(got), torch.stack(want)) <= TOLERANCE[torch.float32]


@every_family
@pytest.mark.parametrize("marker", ["position_ids", "seq_idx"])
def test_generate_continues_the_last_document_of_its_prompt(family, marker):
    model, (documents, batch) = remembering(make_model(family)), packed("cpu", marker)
    generate = partial(model.generate, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, num_beams=2)
    want = generate(documents[-1]).logits
    with enabled():
        assert distance(torch.stack(generate(**batch).logits), torch.stack(want)) <= TOLERANCE[torch.float32]


def test_generate_continues_a_cache_that_it_is_given():
    model, ids, name = remembering(make_model("Mamba2")), batch_of("cpu", False, 12)["input_ids"], cache_name("Mamba2")

    def continued():
        cache = model(ids[:, :8], use_cache=True)[name]
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, name: cache}
        return torch.stack(model.generate(ids[:, 8:], attention_mask=torch.ones(2, 12), **options).logits)

    with torch.no_grad():
        want = continued()
        with enabled():
            assert distance(continued(), want) <= TOLERANCE[torch.float32]


@torch.no_grad()
def test_a_cache_that_is_reordered_or_reset_takes_its_documents_along():
    model, ids, name = remembering(make_model("Bamba")), batch_of("cpu", False, 9)["input_ids"], cache_name("Bamba")
    want = torch.cat([model(ids[1:]).logits[:, -1:], model(ids[:1, 5:]).logits[:, -1:]])
    whole, cache = model(ids).logits, transformers.StaticCache(model.config, max_cache_len=9)
    with enabled():
        model(ids[:, :8], seq_idx=torch.tensor([[0] * 5 + [1] * 3, [0] * 8]), **{name: cache})
        cache.reorder_cache(torch.tensor([1, 0]))
        got = model(ids[[1, 0], 8:], position_ids=torch.tensor([[8]]), **{name: cache}).logits
        assert distance(got, want) <= TOLERANCE[torch.float32]
        cache.reset()
        assert distance(model(ids, **{name: cache}).logits, whole) <= TOLERANCE[torch.float32]


@torch.no_grad()
def test_positions_that_go_back_within_a_document_continue_it():
    """As after a rollback of the cache."""
    model, ids, name = remembering(make_model("Mamba2")), batch_of("cpu", False, 9)["input_ids"], cache_name("Mamba2")
    want = model(ids).logits[:, 6:]
    with enabled():
        cache = model(ids[:, :6], position_ids=torch.arange(6), use_cache=True)[name]
        got = model(ids[:, 6:], position_ids=torch.arange(4, 7), use_cache=True, **{name: cache}).logits
    assert distance(got, want) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("family", ["Mamba2", "GraniteMoeHybrid"])
@pytest.mark.parametrize("marker", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_the_trainer_keeps_a_datasets_markers(family, marker, tmp_path):
    pytest.importorskip("accelerate")
    model, (documents, batch) = remembering(make_model(family)), packed("cpu", marker)
    want, example = alone(model, documents), {name: batch[name].flatten() for name in ("input_ids", marker)}
    with enabled():
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
        predicted = transformers.Trainer(model, arguments).predict(
            [example] * 2, ignore_keys=["cache", "cache_params", "past_key_values"]
        )
    assert distance(torch.from_numpy(predicted.predictions), want.expand(2, -1, -1)) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("prepared", [False, True])
def test_flex_attention(prepared, monkeypatch):
    def eagerly(module, query, key, value, mask, scaling, **_):
        return torch.nn.attention.flex_attention.flex_attention(
            query,
            key,
            value,
            block_mask=mask if not torch.is_tensor(mask) else None,
            scale=scaling,
            score_mod=(lambda score, b, h, q, k: score + mask[b, 0, q, k]) if torch.is_tensor(mask) else None,
        ).transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flex_attention", eagerly)
    monkeypatch.setattr(
        transformers.masking_utils, "create_block_mask", lambda *a, _compile=False, **k: create_block_mask(*a, **k)
    )
    model, (documents, batch) = remembering(make_model("Bamba")).requires_grad_(False), packed("cpu", "seq_idx")
    want, model.config._attn_implementation = alone(model, documents), "flex_attention"
    if prepared:
        labels, tokens = batch.pop("seq_idx")[0], sum(LENGTHS)
        batch["attention_mask"] = {
            "linear_attention": None,
            "full_attention": create_block_mask(
                lambda b, h, q, k: (q >= k) & (labels[q] == labels[k]), 1, 1, tokens, tokens, "cpu"
            ),
        }
    with enabled():
        assert distance(model(**batch, use_cache=False).logits, want) <= TOLERANCE[torch.float32]


@pytest.fixture
def flash_model(monkeypatch):
    """Its attention keeps the sequences of `cu_seq_lens_q` apart, as flash attention does."""

    def attend(module, query, key, value, mask, scaling, cu_seq_lens_q=None, **_):
        lengths = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        parts = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
        attention = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=scaling)
        return torch.cat([attention(*part) for part in parts], 2).transpose(1, 2), None

    for name in ("flash_attention_2", "paged"):
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, attend)
    model = remembering(make_model("GraniteMoeHybrid"))
    model.config._attn_implementation = "flash_attention_2"
    return model


def test_flash_attention_gets_offsets(flash_model):
    documents, batch = packed("cpu")
    want = alone(flash_model, documents)
    with enabled():
        assert distance(flash_model(**batch).logits.detach(), want) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("cause", ["padding", "paged", "records the past"])
def test_several_documents_are_refused_where_they_would_mix_and_one_is_not(flash_model, cause):
    batch, more = packed("cpu")[1], {}
    if cause == "padding":
        more["attention_mask"] = (torch.arange(sum(LENGTHS)) > 0)[None].long()
    elif cause == "paged":
        flash_model.config._attn_implementation = "paged"
    else:
        more[cache_name("GraniteMoeHybrid")] = cache = transformers.DynamicCache(config=flash_model.config)
        cache.layers[0].activate_past_recording()
    with enabled():
        with pytest.raises(ArgumentError, match=f"several documents.*{cause}.*own row"):
            flash_model(**batch, **more)
        assert cause != "records the past" or not cache.has_previous_state(0)
        assert (
            flash_model(batch["input_ids"], position_ids=torch.arange(sum(LENGTHS))[None], **more)
            .logits.isfinite()
            .all()
        )


@pytest.mark.parametrize("name", ["position_ids", "seq_idx"])
def test_a_marker_of_the_wrong_shape(name):
    with enabled(), pytest.raises(ArgumentError, match=rf"{name} has shape \(1, 3\)"):
        make_model("Mamba2")(torch.ones(1, 5, dtype=torch.int64), **{name: torch.zeros(1, 3)})
