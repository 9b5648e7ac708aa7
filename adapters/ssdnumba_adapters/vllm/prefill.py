"""The convolution and the scan of a step's prefills, straight in vLLM's pages."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import ssdnumba


class Prefills(NamedTuple):
    """Of one step, for all the layers that share its metadata."""

    metadata: Any
    tokens: slice  # those of the decodes come first
    sequences: dict[str, Tensor]  # as `ssd` takes them
    decodes: Any  # the metadata of the rest of the step, if there is any

    @classmethod
    def of(cls, metadata: Any) -> "Prefills":
        tokens = slice(metadata.num_decode_tokens, metadata.num_decode_tokens + metadata.num_prefill_tokens)
        decodes = replace(metadata, num_prefills=0, num_prefill_tokens=0) if metadata.num_decodes else None
        return cls(metadata, tokens, sequences_of(metadata), decodes)


def sequences_of(metadata: Any) -> dict[str, Tensor]:
    """vLLM points padding at its null block, which may hold NaN. We take a negative row for that."""
    blocks, continues, checkpoints = (
        metadata.state_indices_tensor_p,
        metadata.has_initial_states_p,
        metadata.checkpoint_meta,
    )
    rows = blocks.masked_fill(blocks == NULL_BLOCK_ID, -1)
    sequences = {
        "cu_seqlens": metadata.query_start_loc_p,
        "state_indices": rows,
        "initial_state_indices": rows.masked_fill(~continues, -1),
    }
    if checkpoints is not None:
        offsets, blocks = checkpoints.checkpoint_offsets, checkpoints.state_indices
        sequences["checkpoint_offsets"] = offsets
        sequences["checkpoint_indices"] = blocks.masked_fill((offsets == 0) | (blocks == NULL_BLOCK_ID), -1)
    return sequences


def convolve_and_scan(
    layer: Any, projected: Tensor, output: Tensor, prefills: Prefills, run: Callable[..., Any] = operator.call
) -> tuple[Any, Any]:
    """With `ssdnumba.explain` for `run`, it returns their plans instead."""
    conv_states, states = layer.kv_cache[:2]
    conv_states = conv_states if is_conv_state_dim_first() else conv_states.mT
    conv_states = conv_states[..., : layer.conv_kernel_size - 1]  # the rest is room for vLLM's drafts
    sizes = layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size
    _, xBC, dt = projected[None, prefills.tokens].split_with_sizes(sizes, 2)
    convolved = xBC.new_empty(xBC.shape)
    convolution = run(
        ssdnumba.conv1d, xBC, layer.conv_weights, layer.conv1d.bias, activation=layer.activation,
        out=convolved, initial_state=conv_states, final_state=conv_states, **prefills.sequences,
    )  # fmt: skip
    x, B, C = layer.split_hidden_states_B_C_fn(convolved)
    by_head, by_group = (1, xBC.shape[1], -1, layer.head_dim), (1, xBC.shape[1], -1, layer.ssm_state_size)
    scan = run(
        ssdnumba.ssd, x.view(by_head), dt, layer.A, B.view(by_group), C.view(by_group),
        D=layer.D, dt_bias=layer.dt_bias, dt_softplus=True,
        out=output[prefills.tokens].view(by_head), initial_state=states, final_state=states, **prefills.sequences,
    )  # fmt: skip
    return convolution, scan


def empty_rings(layer: Any, prefills: Prefills) -> None:
    """ReplaySSM keeps a row's latest tokens in a ring. Releases and backends differ in who empties it for a prefill."""
    if layer.use_replayssm and getattr(layer, "_plans_replayssm_decode", False):
        runner_does = getattr(layer, "use_replayssm_trackers", layer.use_flashinfer_replayssm)
        if not runner_does:
            layer._replayssm_ring_start.index_fill_(0, prefills.metadata.state_indices_tensor_p.long(), 0)


def run_prefills(layer: Any, projected: Tensor, output: Tensor, prefills: Prefills) -> None:
    convolve_and_scan(layer, projected, output, prefills)
    empty_rings(layer, prefills)
