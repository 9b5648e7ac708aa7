"""What a layer calls when it runs its own `forward`, with the signatures that it expects.

Each first takes the function that it replaces, for what no kernel can do. Calls carry the whole model's keywords.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters.mamba_ssm import causal_conv1d_fn, mamba_chunk_scan_combined, selective_state_update
from ssdnumba_adapters.transformers.documents import give_receipt, has_boundaries, last_labels

Function = Callable[..., Any]

CONVOLUTION, SCAN = "causal_conv1d_fn", "mamba2_chunk_scan"
WIDTHS, ACTIVATIONS = (2, 3, 4), (None, "silu", "swish")
_GPU_FLOATS = torch.bfloat16, torch.float16, torch.float32
_SCAN_KEYWORDS = ("D", "z", "dt_bias", "initial_states", "dt_softplus", "dt_limit", "return_final_states")


def beyond_kernels(*tensors: Tensor | None) -> str | None:
    """Why ssdnumba cannot take these, if so."""
    if torch.autograd.forward_ad._current_level >= 0:
        return "ssdnumba has no forward-mode derivative"
    for tensor in tensors:
        if tensor is None:
            continue
        if hasattr(tensor, "to_local"):
            return "ssdnumba takes no DTensor"
        if not (
            (tensor.is_cuda and tensor.dtype in _GPU_FLOATS)
            or ((tensor.is_cpu or tensor.is_meta) and tensor.dtype in (*_GPU_FLOATS, torch.float64))
        ):
            return f"ssdnumba takes no {tensor.dtype} on {tensor.device.type}"
    return None


def against_convolution(weight: Tensor, activation: str | None) -> str | None:
    if weight.shape[-1] not in WIDTHS or activation not in ACTIVATIONS:
        return f"no kernel has width {weight.shape[-1]} and {activation}"
    return None


def _warn(reason: str, part: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"{reason}, so torch does this {part}", stacklevel=3)


def scan(
    theirs: Function,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    **keywords: Any,
) -> Any:
    x, seq_idx = hidden_states, keywords.pop("seq_idx", None)
    if seq_idx is not None:
        give_receipt(keywords, SCAN)
        seq_idx = seq_idx[:, : x.shape[1]].to(x.device).expand(len(x), -1)  # drafts at the end are stepped through
    if reason := beyond_kernels(x, dt, A, B, C, keywords.get("D"), keywords.get("dt_bias")):
        if seq_idx is not None and has_boundaries(seq_idx):
            raise ArgumentError(f"{reason}, and torch's scan would mix this call's documents; give each its own row")
        _warn(reason, "scan")
        return theirs(x, dt, A, B, C, chunk_size, **keywords)
    ours = {name: keywords[name] for name in _SCAN_KEYWORDS if name in keywords}
    if ours.get("initial_states") is not None and torch.is_grad_enabled():
        ours["initial_states"] = ours["initial_states"].clone()  # the cache overwrites it before the backward
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, seq_idx=seq_idx, **ours)


def step(
    theirs: Function,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    x, tensors = hidden_states, (state, hidden_states, dt, A, B, C, D, dt_bias, z)
    if reason := beyond_kernels(*tensors):
        _warn(reason, "step")
        return theirs(state, x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=dt_softplus, z=z)
    if not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)):
        return selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)
    # The step has no gradient, so scan one token. The layers expand dt, A and dt_bias from one value for each head.
    y, final = mamba_chunk_scan_combined(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D,
        z=None if z is None else z[:, None], dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state.clone(), dt_softplus=dt_softplus, dt_limit=(-torch.inf, torch.inf),
        return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return torch.squeeze(y, 1)


def not_fused(*_: Any, **__: Any) -> None:
    """The layer then goes on to its separate convolution, scan and norm."""


def convolve(
    theirs: Function,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Any:
    """Over (batch, channel, token). The first tokens may come from a cache, and then `seq_idx` is shorter."""
    x, seq_idx = hidden_states, keywords.pop("seq_idx", None)
    if keywords.get("dilation", 1) != 1:
        return theirs(x, weight, bias, activation, **keywords)
    if seq_idx is not None:
        give_receipt(keywords, CONVOLUTION)
        seq_idx = last_labels(seq_idx.to(x.device), x.shape[-1]).expand(len(x), -1)
    if not (reason := beyond_kernels(x, weight, bias) or against_convolution(weight, activation)):
        return causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation)
    _warn(reason, "convolution")
    return _convolve_in_torch(x, weight, bias, activation, seq_idx)


def _convolve_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, seq_idx: Tensor | None
) -> Any:
    """Theirs knows no documents."""
    from transformers.activations import ACT2FN

    dtype, tokens, width = torch.promote_types(x.dtype, torch.float32), x.shape[-1], weight.shape[-1]
    numbers = (
        x.new_zeros(1, 1, tokens) if seq_idx is None else seq_idx.diff(prepend=seq_idx[:, :1]).ne(0).cumsum(1)[:, None]
    )
    padded, padded_numbers = (torch.nn.functional.pad(tensor, (width - 1, 0)) for tensor in (x, numbers))
    total = x.new_zeros((), dtype=dtype) if bias is None else bias[:, None].to(dtype)
    for tap in range(width):
        is_ours = padded_numbers[..., tap : tap + tokens] == numbers
        total = total + torch.where(is_ours, padded[..., tap : tap + tokens], 0) * weight[:, tap, None].to(dtype)
    return (total if activation is None else ACT2FN[activation](total)).to(x.dtype)


REPLACEMENTS: dict[str, Function] = {
    CONVOLUTION: convolve,
    SCAN: scan,
    "mamba2_selective_state_update": step,
    "mamba2_split_conv1d_scan_combined": not_fused,
}


def replacement_for(name: str, theirs: Function) -> Function:
    """A closure, since `torch.compile` cannot tell that a `partial` is still the same one."""
    ours = REPLACEMENTS[name]
    return lambda *arguments, **keywords: ours(theirs, *arguments, **keywords)
