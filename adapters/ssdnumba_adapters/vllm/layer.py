"""vLLM's `MambaMixer2`, with the convolution and the scan of its prefills on our kernels. Its decode stays vLLM's."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import ssdnumba

__all__ = ["MambaMixer2", "PrefillOnSsdnumba"]

_precompile = functools.cache(ssdnumba.precompile)


def _sequences_of(metadata: Any) -> dict[str, Any]:
    """vLLM points padding at its null block, which may hold NaN. We take a negative row for that."""
    blocks, checkpoints = metadata.state_indices_tensor_p, metadata.checkpoint_meta
    rows = torch.where(blocks == NULL_BLOCK_ID, -1, blocks)
    continues = metadata.has_initial_states_p
    sequences = {
        "cu_seqlens": metadata.query_start_loc_p,
        "state_indices": rows,
        "initial_state_indices": torch.full_like(rows, -1) if continues is None else torch.where(continues, rows, -1),
    }
    if checkpoints is not None:
        sequences["checkpoint_offsets"] = checkpoints.checkpoint_offsets
        sequences["checkpoint_indices"] = torch.where(checkpoints.checkpoint_offsets > 0, checkpoints.state_indices, -1)
    return sequences


class PrefillOnSsdnumba(MambaMixer2):
    def _warmup_ssd_kernels(self, projected_states: Tensor) -> None:
        if self.use_replayssm:
            init_logger("vllm.ssdnumba").warning_once("With ReplaySSM the prefill stays vLLM's, which resets its ring")
            super()._warmup_ssd_kernels(projected_states)
        elif projected_states.is_cuda:
            sizes = self.head_dim, self.ssm_state_size, projected_states.dtype
            _precompile(*sizes, width=self.conv_kernel_size, device=projected_states.get_device())

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> Any:
        context = get_forward_context()
        metadata = (context.attn_metadata or {}).get(self.prefix)
        if metadata is None or not metadata.num_prefills or self.use_replayssm:
            return super().conv_ssm_forward(projected_states, output)
        tokens = slice(metadata.num_decode_tokens, metadata.num_decode_tokens + metadata.num_prefill_tokens)
        self._prefill(projected_states[None, tokens], output[None, tokens], _sequences_of(metadata))
        if metadata.num_decodes:  # their tokens come first
            decodes = replace(metadata, num_prefills=0, num_prefill_tokens=0)
            with override_forward_context(replace(context, attn_metadata={self.prefix: decodes})):
                super().conv_ssm_forward(projected_states, output)
        return None

    def _prefill(self, projected: Tensor, output: Tensor, sequences: dict[str, Any]) -> None:
        _, xBC, dt = projected.split([self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size], -1)
        conv_pool, pool = self.kv_cache[0] if is_conv_state_dim_first() else self.kv_cache[0].mT, self.kv_cache[1]
        conv_pool = conv_pool[..., : self.conv_kernel_size - 1]  # the rest is room for vLLM's drafts
        convolved, _ = ssdnumba.conv1d(
            xBC, self.conv_weights, self.conv1d.bias, activation=self.activation,
            initial_state=conv_pool, final_state=conv_pool, **sequences,
        )  # fmt: skip
        x, B, C = self.split_hidden_states_B_C_fn(convolved)
        by_head, by_group = (-1, self.head_dim), (-1, self.ssm_state_size)
        ssdnumba.ssd(
            x.unflatten(2, by_head), dt, self.A, B.unflatten(2, by_group), C.unflatten(2, by_group),
            D=self.D, dt_bias=self.dt_bias, dt_softplus=True,
            out=output.unflatten(2, by_head), initial_state=pool, final_state=pool, **sequences,
        )  # fmt: skip
