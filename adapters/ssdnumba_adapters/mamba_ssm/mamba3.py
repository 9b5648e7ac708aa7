"""mamba-ssm's Mamba-3 with a single input and output: its function, and its layer's documents and step."""

import contextvars
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters._patches import Patches, comes_from
from ssdnumba_adapters.mamba_ssm.conventions import in_their_names, without_autocast
from ssdnumba_adapters.torch import mamba3, mamba3_step

_THEIR_NAMES = {
    "x": "V", "dt": "DT", "log_decay": "ADT", "B": "K", "C": "Q", "trap": "Trap", "angles": "Angles", "z": "Z",
    "B_bias": "K_bias", "C_bias": "Q_bias", "initial_state": "Input_States", "initial_state_angle": "Input_States[0]",
    "initial_state_ssm": "Input_States[1]", "initial_state_B": "Input_States[2]", "initial_state_x": "Input_States[3]",
}  # fmt: skip

# The state of the layer whose step is running its forward.
_stepping: contextvars.ContextVar[Any] = contextvars.ContextVar("stepping", default=None)


@in_their_names(**_THEIR_NAMES)
def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Returns `out`, or it and the four final states. `chunk_size` does not change the result, and is ignored.

    It keeps the dtypes that it is given, where mamba-ssm rounds to bfloat16.
    """
    for name, tensor in (("ADT", ADT), ("DT", DT), ("Trap", Trap)):
        if V.ndim == 4 and tensor.shape != (needed := (V.shape[0], V.shape[2], V.shape[1])):
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; (batch, nheads, seqlen) = {needed} is needed")
    by_token = V, DT.mT, ADT.mT, K, Q, Trap.mT, Angles
    parameters: dict[str, Any] = {"B_bias": K_bias, "C_bias": Q_bias, "D": D}
    if not torch.compiler.is_compiling() and (state := _stepping.get()) is not None:
        with torch.no_grad():  # as in mamba-ssm, no gradient flows through a step
            token = (tensor[:, 0] for tensor in by_token)
            return mamba3_step(state, *token, **parameters, z=None if Z is None else Z[:, 0])[:, None]
    with without_autocast(V):
        out, final = mamba3(
            *by_token, **parameters, z=Z, initial_state=Input_States, cu_seqlens=cu_seqlens,
            return_final_state=return_final_states,
        )  # fmt: skip
    return (out, *final) if return_final_states else out


def _offsets_of(seq_idx: Tensor) -> Tensor:
    """Of the documents, with the rows end to end. Counting them waits for the GPU."""
    starts = torch.nn.functional.pad(seq_idx.diff() != 0, (1, 0), value=True)[:, : seq_idx.shape[1]]
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=seq_idx.numel()).int()


def _with_documents(forward: Any) -> Any:
    """mamba-ssm's takes `seq_idx` and drops it, so its documents mix."""

    @functools.wraps(forward)
    def by_offsets(
        self: Any, u: Tensor, seq_idx: Any = None, cu_seqlens: Any = None, inference_params: Any = None
    ) -> Any:
        if seq_idx is None or cu_seqlens is not None or (inference_params and inference_params.seqlen_offset):
            return forward(self, u, seq_idx, cu_seqlens, inference_params)
        if seq_idx.shape != u.shape[:2]:
            raise ArgumentError(f"seq_idx has shape {tuple(seq_idx.shape)}; {tuple(u.shape[:2])} is needed")
        offsets, u = _offsets_of(seq_idx).to(u.device), u.masked_fill(seq_idx.to(u.device)[..., None] < 0, 0)
        if len(offsets) <= len(u) + 1:
            return forward(self, u, None, None, inference_params)
        if inference_params is not None:
            raise ArgumentError("seq_idx has several documents in a row, but the cache has one state; pass cu_seqlens")
        return forward(self, u.flatten(0, 1)[None], None, offsets).view(*seq_idx.shape, -1)

    return by_offsets


def mamba3_patches(module: ModuleType) -> Patches:
    """The step is the layer's own forward on one token, so it follows whatever that does to the projection."""
    if not comes_from(module.mamba3_siso_combined, "mamba_ssm"):
        return {}
    patches: Patches = {(module, "mamba3_siso_combined"): mamba3_siso_combined}
    theirs, forward = module.Mamba3.step, module.Mamba3.forward
    if not (comes_from(theirs, "mamba_ssm") and comes_from(forward, "mamba_ssm")):
        return patches

    @torch.compiler.disable
    @functools.wraps(theirs)
    def step(
        self: Any, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor, **kwargs: Any
    ) -> Any:
        if self.is_mimo or module.mamba3_siso_combined is not mamba3_siso_combined:
            return theirs(self, u, angle_state, ssm_state, k_state, v_state, **kwargs)
        if u.ndim == 3 and u.shape[1] != 1:  # `forward` hands on its own input, with the axis of tokens
            raise ArgumentError(f"u has {u.shape[1]} tokens in each row; after the prompt, one at a time is needed")
        earlier = _stepping.set((angle_state, ssm_state, k_state.squeeze(1), v_state))
        try:
            out = forward(self, u) if u.ndim == 3 else forward(self, u[:, None])[:, 0]
        finally:
            _stepping.reset(earlier)
        return out, angle_state, ssm_state, k_state, v_state

    return patches | {(module.Mamba3, "step"): step, (module.Mamba3, "forward"): _with_documents(forward)}
