"""mamba-ssm 2.3's functions and causal-conv1d's, with their signatures. They need neither package, nor Triton.

`enable()` puts them under mamba-ssm's `Mamba2` and Megatron's `MambaMixer`.
"""

import importlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba_adapters._causal_conv1d import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from ssdnumba_adapters._conventions import in_their_names, marks_of, resets_of
from ssdnumba_adapters._patches import Patcher, Patches
from ssdnumba_adapters._twin import DIFFERENTIABLE
from ssdnumba_adapters.torch import rmsnorm, ssd_step, ssd_with_snapshots

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "disable",
    "enable",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
]

_patcher = Patcher()


@in_their_names(log_decay="seq_idx", snapshot_offsets="cu_seqlens", initial_state="initial_states")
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
    resets = resets_of(seq_idx, x)
    resets = None if resets is None else resets[..., None].expand(x.shape[:3])
    scan: dict[str, Any] = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "dt_bias": dt_bias, "log_decay": resets}
    scan |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "return_final_state": return_final_states}
    scan |= {"D": D, "z": z, "initial_state": initial_states}
    if return_varlen_states:
        out, final, varlen_states = ssd_with_snapshots(scan | {"snapshot_offsets": cu_seqlens})
    else:
        out, final = DIFFERENTIABLE["ssd"](scan)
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
    conv_weight="conv1d_weight", conv_bias="conv1d_bias", initial_state="initial_states", resets="seq_idx",
    mask="seq_idx", norm_weight="rmsnorm_weight", eps="rmsnorm_eps",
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
    given: dict[str, Any] = {"zxbcdt": row, "conv_weight": conv1d_weight, "conv_bias": conv1d_bias, "A": A, "D": D}
    given |= {"dt_bias": dt_bias, "dt_limit": dt_limit, "activation": activation, "initial_state": initial_states}
    given |= {"headdim": headdim, "ngroups": ngroups, "return_final_state": return_final_states}
    if rmsnorm_weight is not None:
        given |= {"norm_weight": rmsnorm_weight, "eps": rmsnorm_eps, "norm_before_gate": norm_before_gate}
    out, _, final = DIFFERENTIABLE["mixer"](given | marks_of(seq_idx, zxbcdt))
    if mlp:
        out = torch.cat([torch.nn.functional.silu(mlp[0]) * mlp[1], out], -1)
    if outproj_weight is not None:
        out = torch.nn.functional.linear(out, outproj_weight, outproj_bias)
    return (out, final) if return_final_states else out


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Any:
    return rmsnorm(x, weight, bias, z=z, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate)


def _patches_for(layer_module: str) -> Patches:
    """The layers import the functions by name, so their own modules' names are the ones to rebind."""
    module = importlib.import_module(layer_module)
    functions = (
        causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states,
        mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined, selective_state_update,
    )  # fmt: skip
    if not hasattr(module, "mamba_split_conv1d_scan_combined"):
        raise PlatformError(f"{layer_module} does not use mamba_split_conv1d_scan_combined; ssdnumba does not know it")
    patches: Patches = {(module, function.__name__): function for function in functions}
    if hasattr(module, "is_causal_conv1d_min_version"):  # Megatron asks it before it packs sequences
        patches[module, "is_causal_conv1d_min_version"] = lambda *_, **__: True
    return patches


def enable() -> None:
    """For mamba-ssm's `Mamba2`, and Megatron's `MambaMixer` if it is installed. It imports both."""
    try:
        patches = _patches_for("mamba_ssm.modules.mamba2")
    except ImportError as error:
        raise PlatformError(f"enable() needs mamba-ssm's layers, which cannot be imported: {error}") from error
    patches[importlib.import_module("mamba_ssm.ops.triton.layernorm_gated"), "rmsnorm_fn"] = rmsnorm_fn
    try:
        patches |= _patches_for("megatron.core.ssm.mamba_mixer")
    except (ImportError, PlatformError) as error:
        if getattr(error, "name", None) not in ("megatron", "megatron.core"):
            warnings.warn(f"Megatron runs without ssdnumba: {error}", stacklevel=2)
    _patcher.apply(patches)


def disable() -> None:
    """Put back what `enable()` replaced."""
    _patcher.restore()
