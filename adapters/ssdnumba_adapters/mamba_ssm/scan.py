"""mamba-ssm's scan, its step and its fused function, with their signatures."""

import math
from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters.mamba_ssm.conventions import as_labels, in_their_names, without_autocast
from ssdnumba_adapters.torch import mixer, ssd, ssd_snapshots, ssd_step


@in_their_names(snapshot_offsets="cu_seqlens", initial_state="initial_states")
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
    options: dict[str, Any] = {"D": D, "z": z, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    options |= {
        "initial_state": initial_states,
        "seq_idx": as_labels(seq_idx),
        "return_final_state": return_final_states,
    }
    with without_autocast(x):
        if not return_varlen_states:
            out, final = ssd(x, dt, A, B, C, **options)
        elif cu_seqlens is None or len(x) != 1:
            raise ArgumentError("return_varlen_states needs cu_seqlens and a batch of 1")
        else:
            out, final, varlen_states = ssd_snapshots(x, dt, A, B, C, cu_seqlens, **options)
    results = [out, final] if return_final_states else [out]
    if return_varlen_states:
        results.append(varlen_states.to(state_dtype or C.dtype))
    return tuple(results) if len(results) > 1 else out


@in_their_names(state_indices="state_batch_indices")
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


@in_their_names(
    conv_weight="conv1d_weight", conv_bias="conv1d_bias", initial_state="initial_states",
    norm_weight="rmsnorm_weight", eps="rmsnorm_eps",
)  # fmt: skip
def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float | None = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Returns `out`, or `(out, final_states)`. `chunk_size` and `state_dtype` are ignored.

    The output projection is torch's, and so is the gated MLP on any channels in front of z.
    """
    if headdim is None and D.ndim != 2:
        raise ArgumentError("headdim is None, so D must be (nheads, headdim)")
    if outproj_weight is None and outproj_bias is not None:
        raise ArgumentError("outproj_bias is given without outproj_weight")
    headdim = D.shape[1] if headdim is None else headdim
    d_mlp = max(0, zxbcdt.shape[-1] - len(A) * (headdim + 1) - len(conv1d_weight)) // 2
    *mlp, row = zxbcdt.split([d_mlp, d_mlp, zxbcdt.shape[-1] - 2 * d_mlp], -1) if d_mlp else [zxbcdt]
    norm = {"norm_weight": rmsnorm_weight, "eps": rmsnorm_eps, "norm_before_gate": norm_before_gate}
    with without_autocast(row):
        out, _, final = mixer(
            row, conv1d_weight, conv1d_bias, A, headdim=headdim, ngroups=ngroups, D=D, dt_bias=dt_bias,
            dt_limit=dt_limit, activation=activation, initial_state=initial_states, seq_idx=as_labels(seq_idx),
            return_final_state=return_final_states, **{} if rmsnorm_weight is None else norm,
        )  # fmt: skip
    if mlp:
        out = torch.cat([torch.nn.functional.silu(mlp[0]) * mlp[1], out], -1)
    if outproj_weight is not None:
        out = torch.nn.functional.linear(out, outproj_weight, outproj_bias)
    return (out, final) if return_final_states else out
