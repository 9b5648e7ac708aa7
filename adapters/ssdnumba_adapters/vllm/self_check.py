"""Judges a layer by its results: at start-up, a copy of it runs a small batch both ways on scratch pages."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

import ssdnumba
from ssdnumba_adapters.vllm import prefill

TOLERANCE = 0.03  # for a token or a page. Both ways round to 16 bits several times
PAGES, ROWS, CHECKPOINT_ROW = 6, (4, 1, 3), 2
DECODE_TOKENS = 2  # which both ways must skip. vLLM's decode is not set up yet, so they have no request

Random = Callable[..., Tensor]


def random_on(device: torch.device) -> Random:
    """It leaves the engine's seeds alone."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda shape, dtype: torch.randn(shape, generator=generator, device=device).to(dtype)


def differ(ours: Tensor, theirs: Tensor) -> bool:
    """In any entry of the first axis."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return True
    ours, theirs = (each.reshape(len(each), -1).float() for each in (ours, theirs))
    return not bool(((ours - theirs).norm(dim=1) <= TOLERANCE * theirs.norm(dim=1)).all())


def _with_scratch(layer: Any, random: Random) -> tuple[Any, dict[str, Tensor]]:
    """A copy of the layer, and all that it may write. Its weights are random, with heads that forget slowly."""
    stand_in, conv1d = copy.copy(layer), copy.copy(layer.conv1d)
    weights = {
        name: random(getattr(layer, name).shape, getattr(layer, name).dtype)
        for name in ("conv_weights", "A", "D", "dt_bias")
    }
    weights["A"], weights["dt_bias"] = -weights["A"].abs() / 10, weights["dt_bias"] - 2
    if layer.conv1d.bias is not None:
        vars(conv1d)["bias"] = random(layer.conv1d.bias.shape, layer.conv1d.bias.dtype)
    parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    pages = tuple((random((PAGES, *shape), torch.float32).abs() + 1).to(dtype) for shape, dtype in parts)
    counters = {  # some releases keep ReplaySSM's beside the pages
        name: torch.ones(PAGES, dtype=torch.int32, device=layer.A.device)
        for name, value in vars(layer).items()
        if isinstance(value, Tensor) and value.dtype == torch.int32
    }
    vars(stand_in).update(weights | counters, conv1d=conv1d, kv_cache=pages)
    names = "the convolution's state", "the state", *(f"part {place} of a page" for place in range(2, len(pages)))
    return stand_in, dict(zip(names, pages, strict=True)) | counters


def _metadata(layer: Any, config: Any) -> Any:
    """From vLLM's own builder: a new sequence with a checkpoint, and two that go on, one for less than a window."""
    device, chunk = layer.A.device, config.model_config.get_mamba_chunk_size()
    lengths, earlier = (chunk + 37, 2, 21), (0, 50, chunk - 5)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    totals = offsets.diff() + offsets.new_tensor(earlier)
    spec = MambaSpec(
        block_size=2 * int(totals.max()), shapes=tuple(layer.get_state_shape()), dtypes=layer.get_state_dtype()
    )
    columns = 2 + config.num_speculative_tokens
    common = CommonAttentionMetadata(
        query_start_loc=offsets.to(device), query_start_loc_cpu=offsets,
        seq_lens=totals.to(device), seq_lens_cpu_upper_bound=totals, max_seq_len=int(totals.max()),
        num_reqs=len(lengths), num_actual_tokens=sum(lengths), max_query_len=max(lengths),
        block_table_tensor=offsets.new_tensor(ROWS)[:, None].repeat(1, columns).to(device),
        slot_mapping=torch.zeros(sum(lengths), dtype=torch.int64, device=device), is_prefilling=totals > 0,
    )  # fmt: skip
    metadata = layer.get_attn_backend().get_builder_cls()(spec, [layer.prefix], config, device).build(0, common)
    is_first = offsets.new_tensor([1, 0, 0]).to(device)
    checkpoints = MambaPrefillCheckpointMetadata(is_first * metadata.cu_chunk_seqlen_p[1], is_first * CHECKPOINT_ROW)
    first_chunks = torch.zeros_like(is_first, dtype=torch.int64)
    return replace(
        metadata, num_decode_tokens=DECODE_TOKENS, checkpoint_meta=checkpoints, checkpoint_chunk_idx=first_chunks
    )


def _precompile(layer: Any, projected: Tensor, output: Tensor, batches: list[Any]) -> None:
    steps = [prefill.Prefills.of(metadata) for metadata in batches]
    for step in tuple(steps):  # one token has no stride between tokens, so it may take other kernels
        offsets = {name: each.clamp(max=1) for name, each in step.sequences.items() if not name.endswith("indices")}
        steps.append(step._replace(tokens=slice(1), sequences=step.sequences | offsets))
    plans = [
        plan for step in steps for plan in prefill.convolve_and_scan(layer, projected, output, step, ssdnumba.explain)
    ]
    if projected.is_cuda:
        ssdnumba.precompile(like=plans, device=projected.get_device())


def difference(layer: Any, config: Any, dtype: torch.dtype) -> str | None:
    """What the two ways differ in, if anything. It also builds every kernel that the layer can reach."""
    random = random_on(layer.A.device)
    (stand_in, written), metadata = _with_scratch(layer, random), _metadata(layer, config)
    tokens, inner = DECODE_TOKENS + metadata.num_prefill_tokens, layer.tped_intermediate_size
    projected = random((tokens, inner + layer.tped_conv_size + layer.tped_dt_size), dtype)
    written["the output"] = output = projected.new_ones(tokens, inner)
    before = {name: tensor.clone() for name, tensor in written.items()}
    batches = [metadata, replace(metadata, checkpoint_meta=None, checkpoint_chunk_idx=None)]
    _precompile(stand_in, projected, output, batches)

    def results_of(way: Callable[..., Any], *more: Any) -> dict[str, Tensor]:
        for name, tensor in written.items():
            tensor.copy_(before[name])
        way(stand_in, projected.clone(), output, *more)
        return {name: tensor.clone() for name, tensor in written.items()}

    for batch in batches:
        with override_forward_context(replace(get_forward_context(), attn_metadata={layer.prefix: batch})):
            theirs = results_of(MambaMixer2.conv_ssm_forward)
        ours = results_of(prefill.run_prefills, prefill.Prefills.of(batch))
        if names := [name for name in written if differ(ours[name], theirs[name])]:
            return f"it and ssdnumba differ in {', '.join(names)}"
    return None
