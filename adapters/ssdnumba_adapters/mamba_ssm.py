"""mamba-ssm 2.3's two SSD functions, with its signatures. They need neither that package nor Triton."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba_adapters._segments import chain_states, log_decays
from ssdnumba_adapters._twin import DIFFERENTIABLE
from ssdnumba_adapters.torch import final_states, ssd_step

__all__ = ["mamba_chunk_scan_combined", "selective_state_update"]

_FORGETS = -1000.0  # a log decay whose exp is 0 in float64 too, and which sums can still hold
_THEIR_NAMES = {"log_decay": "seq_idx", "initial_state": "initial_states", "state_indices": "state_batch_indices"}


@contextlib.contextmanager
def _in_their_names() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (re.sub(r"\w+", lambda word: _THEIR_NAMES.get(word[0], word[0]), str(error)),)
        raise


def _resets(seq_idx: Tensor | None, x: Tensor) -> Tensor | None:
    """An extra log decay that erases the state wherever the index changes.

    The host then need not know how many sequences there are, so it does not wait.
    """
    if seq_idx is None:
        return None
    if not isinstance(seq_idx, Tensor):
        raise ArgumentTypeError(f"seq_idx is a {type(seq_idx).__name__}; a torch tensor is needed")
    if seq_idx.shape != x.shape[:2]:
        raise ArgumentError(
            f"seq_idx has shape {tuple(seq_idx.shape)}; (batch, seqlen) = {tuple(x.shape[:2])} is needed"
        )
    changes = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    return (changes.float() * _FORGETS)[..., None].expand(x.shape[:3])


@_in_their_names()
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Returns `out`, or `(out, [final_states], [varlen_states])`.

    `chunk_size` does not change the result, and is ignored. Only `seq_idx` resets the state;
    `cu_seqlens` picks the tokens after which the varlen states are taken, and `state_dtype` is theirs alone.
    """
    if return_varlen_states and (cu_seqlens is None or len(x) != 1):
        raise ArgumentError("return_varlen_states needs cu_seqlens and a batch of 1")
    resets = _resets(seq_idx, x)
    scan: dict[str, Any] = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "dt_bias": dt_bias, "log_decay": resets}
    scan |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "return_final_state": return_final_states}
    out, final = DIFFERENTIABLE["ssd"](scan | {"D": D, "z": z, "initial_state": initial_states})
    results = [out]
    if return_final_states:
        results.append(final)
    if return_varlen_states and cu_seqlens is not None:
        with torch.no_grad():
            summaries = final_states(scan | {"cu_seqlens": cu_seqlens})
            logs = log_decays(dt, A, dt_bias, dt_softplus, dt_limit)[0].double()
            sums = torch.nn.functional.pad((logs if resets is None else logs + resets[0]).cumsum(0), (0, 0, 1, 0))
            decays = sums[cu_seqlens.clamp(0, len(logs))].diff(dim=0).exp()
            if initial_states is not None:
                summaries[:1] += decays[:1, :, None, None] * initial_states
            results.append(chain_states(summaries, decays).to(state_dtype or C.dtype))
    return tuple(results) if len(results) > 1 else out


@_in_their_names()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Any tensor may lack its axis of heads or groups. As in mamba-ssm, dt is not clipped and no gradient flows."""

    def with_heads(tensor: Any, rank: int, axis: int) -> Any:
        return tensor if tensor is None or tensor.ndim == rank else tensor.unsqueeze(axis)

    with torch.no_grad():
        y: Tensor = ssd_step(
            with_heads(state, 4, 1),
            with_heads(x, 3, 1),
            with_heads(dt, 3, 1),
            with_heads(A, 3, 0),
            with_heads(B, 3, 1),
            with_heads(C, 3, 1),
            D=with_heads(D, 2, 0),
            z=with_heads(z, 3, 1),
            dt_bias=with_heads(dt_bias, 2, 0),
            dt_softplus=dt_softplus,
            dt_limit=(-math.inf, math.inf),
            state_indices=state_batch_indices,
        )
    return y if state.ndim == 4 else y.squeeze(1)
