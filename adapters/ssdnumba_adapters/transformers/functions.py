"""What a `transformers` layer calls when it runs its own `forward`, with the signatures that it expects."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ssdnumba.spec.common import WIDTHS
from ssdnumba.spec.options import ACTIVATIONS, NO_LIMIT
from ssdnumba_adapters._causal_conv1d import causal_conv1d_fn
from ssdnumba_adapters._documents import numbered
from ssdnumba_adapters._twin import need_gradient
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined
from ssdnumba_adapters.torch import ssd_step

_SCAN_KEYWORDS = ("D", "z", "dt_bias", "initial_states", "dt_softplus", "dt_limit", "return_final_states")


def scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **keywords: Any) -> Any:
    """Calls carry the whole model's keywords, most of which are not for the scan."""
    ours = {name: keywords[name] for name in _SCAN_KEYWORDS if name in keywords}
    if ours.get("initial_states") is not None and torch.is_grad_enabled():
        ours["initial_states"] = ours["initial_states"].clone()  # the cache overwrites it before the backward
    if (seq_idx := keywords.get("seq_idx")) is not None:
        # Draft tokens at the end are stepped through, and not scanned.
        ours["seq_idx"] = seq_idx[:, : x.shape[1]].to(x.device).expand(len(x), -1)
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, **ours)


def step(
    state: Tensor,
    x: Tensor,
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
    if not need_gradient((state, x, dt, A, B, C, D, dt_bias, z)):
        return ssd_step(state, x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=NO_LIMIT)
    # The step has no gradient, so scan one token. The layers expand dt, A and dt_bias from one value for each head.
    y, final = mamba_chunk_scan_combined(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D,
        z=None if z is None else z[:, None], dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state.clone(), dt_softplus=dt_softplus, dt_limit=NO_LIMIT, return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return torch.squeeze(y, 1)


def not_fused(*_: Any, **__: Any) -> None:
    """The layer then goes on to its separate convolution, scan and norm."""


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Any:
    """Over (batch, channel, token). The first tokens may come from a cache, and then `seq_idx` is shorter."""
    from transformers.activations import ACT2FN

    batch, tokens, width = len(hidden_states), hidden_states.shape[-1], weight.shape[-1]
    if seq_idx is not None:
        seq_idx = numbered(seq_idx.to(hidden_states.device), tokens).expand(batch, -1)
    if width in WIDTHS and activation in ACTIVATIONS:
        return causal_conv1d_fn(hidden_states, weight, bias, seq_idx, activation=activation)
    if not torch.compiler.is_compiling():
        warnings.warn(f"no kernel has width {width} and {activation}, so torch does this convolution", stacklevel=2)
    dtype = torch.promote_types(hidden_states.dtype, torch.float32)
    sequence = (hidden_states.new_zeros(1, tokens) if seq_idx is None else seq_idx)[:, None]
    padded, padded_sequence = (torch.nn.functional.pad(tensor, (width - 1, 0)) for tensor in (hidden_states, sequence))
    total = hidden_states.new_zeros((), dtype=dtype) if bias is None else bias[:, None].to(dtype)
    for tap in range(width):
        is_ours = padded_sequence[..., tap : tap + tokens] == sequence
        total = total + torch.where(is_ours, padded[..., tap : tap + tokens], 0) * weight[:, tap, None].to(dtype)
    return (total if activation is None else ACT2FN[activation](total)).to(hidden_states.dtype)
