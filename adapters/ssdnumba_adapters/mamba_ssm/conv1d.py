"""causal-conv1d's functions, with its signatures. Its tensors have the channels before the tokens."""

from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters.mamba_ssm.conventions import as_labels, in_their_names, without_autocast
from ssdnumba_adapters.torch import conv1d, conv1d_step


@in_their_names(initial_state="initial_states")
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """x is (batch, channels, seqlen), in any memory order. Returns `out`, or `(out, final_states)`."""
    if x.ndim != 3:
        raise ArgumentError(f"x has shape {tuple(x.shape)}; (batch, channels, seqlen) is needed")
    with without_autocast(x):
        y, final = conv1d(
            x.mT, weight, bias, activation=activation, initial_state=initial_states, seq_idx=as_labels(seq_idx),
            return_final_state=return_final_states,
        )  # fmt: skip
    if not return_final_states:
        return y.mT
    if final_states_out is not None and final_states_out.shape != final.shape:
        raise ArgumentError(
            f"final_states_out has shape {tuple(final_states_out.shape)}; {tuple(final.shape)} is needed"
        )
    return y.mT, final if final_states_out is None else final_states_out.copy_(final)


@in_their_names(
    state="conv_state", initial_state="conv_state", final_state="conv_state", state_indices="conv_state_indices"
)
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is (batch, channels), or has tokens after them. No gradient flows.

    With `cache_seqlens` the state is a ring, whose next input goes to that place modulo its length.
    """
    tokens = x[:, None] if x.ndim == 2 else x.mT

    def update(state: Tensor, rows: Tensor | None) -> Any:
        if tokens.shape[1] == 1:
            return conv1d_step(state, tokens[:, 0], weight, bias, activation=activation, state_indices=rows)[:, None]
        states: dict[str, Any] = {"initial_state": state, "final_state": state, "state_indices": rows}
        return conv1d(tokens, weight, bias, activation=activation, **states)[0]

    with torch.no_grad(), without_autocast(x):
        if cache_seqlens is None or not len(conv_state):
            y: Tensor = update(conv_state, conv_state_indices)
        else:
            if cache_seqlens.shape != x.shape[:1]:
                raise ArgumentError(f"cache_seqlens has shape {tuple(cache_seqlens.shape)}; ({len(x)},) is needed")
            own = torch.arange(len(x), device=x.device)
            rows = own if conv_state_indices is None else conv_state_indices.to(x.device)
            window = _rotated(conv_state[rows.clamp(0, len(conv_state) - 1)], cache_seqlens)
            y = update(window, torch.where((rows >= 0) & (rows < len(conv_state)), own, -1))
            # A convolution of no tokens copies rows, and skips those of padding.
            ring = _rotated(window, -cache_seqlens - tokens.shape[1])
            conv1d(
                tokens[:, :0], weight, initial_state=ring, initial_state_indices=own,
                final_state=conv_state, state_indices=own if conv_state_indices is None else conv_state_indices,
            )  # fmt: skip
    return y[:, 0] if x.ndim == 2 else y.mT


def _rotated(states: Tensor, by: Tensor) -> Tensor:
    places = (torch.arange(states.shape[2], device=states.device) + by[:, None, None]) % states.shape[2]
    return states.take_along_dim(places, 2)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Each sequence's last inputs behind zeros, as (nseqs, channels, state_len). x is (tokens, channels)."""
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=cu_seqlens.device)
    inputs = x if len(x) else x.new_zeros(1, x.shape[1])
    return torch.where((tokens >= cu_seqlens[:-1, None])[..., None], inputs[tokens.clamp(min=0)], 0).mT
