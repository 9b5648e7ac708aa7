"""Joins the states of consecutive runs of tokens."""

import torch
from torch import Tensor


def log_decays(
    dt: Tensor, A: Tensor, dt_bias: Tensor | None, dt_softplus: bool, dt_limit: tuple[float, float]
) -> Tensor:
    """Each token's dt A, as (batch, seqlen, nheads), in float32 or better."""
    dtype = torch.promote_types(dt.dtype, torch.float32)
    step = dt.to(dtype) if dt_bias is None else dt + dt_bias.to(dtype)
    return (torch.nn.functional.softplus(step) if dt_softplus else step).clamp(*dt_limit) * A


def chain_states(summaries: Tensor, decays: Tensor) -> Tensor:
    """The state after each run, from what each adds and how much each decays. Runs are the first axis."""
    states, decays, distance = summaries.clone(), decays[..., None, None].to(summaries.dtype, copy=True), 1
    while distance < len(states):
        states[distance:] += decays[distance:] * states[:-distance]
        decays[distance:] = decays[distance:] * decays[:-distance]
        distance *= 2
    return states
