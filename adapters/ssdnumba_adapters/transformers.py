"""Makes the Mamba-2 layers of `transformers` use ssdnumba, whether a model is made before or after `enable()`.

Each family's layer looks up its scan, step and convolution among its module's globals at every
call, so rebinding those is enough. The layer keeps its own norm, which differs between families.
"""

import functools
import importlib
import importlib.util
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import PlatformError
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined
from ssdnumba_adapters.torch import ssd_step

__all__ = ["disable", "enable"]

FAMILIES = ("mamba2", "bamba", "granitemoehybrid", "falcon_h1", "zamba2", "nemotron_h")
# What the layers pass by position.
_LEADING_PARAMETERS = {
    "mamba2_chunk_scan": ("hidden_states", "dt", "A", "B", "C", "chunk_size"),
    "mamba2_selective_state_update": ("state", "hidden_states", "dt", "A", "B", "C", "D"),
    "mamba2_split_conv1d_scan_combined": ("zxbcdt",),
    "causal_conv1d_fn": ("hidden_states", "weight", "bias", "activation"),
}
_SCAN_KEYWORDS = ("D", "z", "dt_bias", "initial_states", "seq_idx", "dt_softplus", "dt_limit", "return_final_states")

_originals: dict[tuple[ModuleType, str], Any] = {}


def _scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **keywords: Any) -> Any:
    """Calls carry the whole model's keywords, most of which are not for the scan."""
    ours = {name: keywords[name] for name in _SCAN_KEYWORDS if name in keywords}
    if ours.get("initial_states") is not None and torch.is_grad_enabled():
        ours["initial_states"] = ours["initial_states"].clone()  # the cache overwrites it before the backward
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, **ours)


def _step(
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
) -> Tensor:
    unlimited = -math.inf, math.inf
    if not (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (state, x, dt, A, B, C, D, dt_bias, z))
    ):
        return ssd_step(state, x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=unlimited)
    # The step has no gradient, so scan one token. The layers expand dt, A and dt_bias from one value for each head.
    y, final = mamba_chunk_scan_combined(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D,
        z=None if z is None else z[:, None], dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state.clone(), dt_softplus=dt_softplus, dt_limit=unlimited, return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return torch.squeeze(y, 1)


def _not_fused(*_: Any, **__: Any) -> None:
    """The layer then goes on to its separate convolution, scan and norm."""


def _convolve(
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """The fallback's causal convolution over (batch, channel, token), but no tap reaches into another sequence."""
    if seq_idx is None:
        return original(hidden_states, weight, bias, activation=activation, **keywords)
    from transformers.activations import ACT2FN

    tokens, width = hidden_states.shape[-1], weight.shape[-1]
    # A cache puts earlier tokens in front, and they belong to the first sequence.
    seq_idx = torch.cat([seq_idx[:, :1].expand(-1, tokens - seq_idx.shape[1]), seq_idx], 1)
    sequence = torch.nn.functional.pad(seq_idx.diff().ne(0).cumsum(1), (1, 0))[:, None]
    dtype = torch.promote_types(hidden_states.dtype, torch.float32)
    padded, padded_sequence = (torch.nn.functional.pad(tensor, (width - 1, 0)) for tensor in (hidden_states, sequence))
    total = hidden_states.new_zeros((), dtype=dtype) if bias is None else bias[:, None].to(dtype)
    for tap in range(width):
        is_ours = padded_sequence[..., tap : tap + tokens] == sequence
        total = total + torch.where(is_ours, padded[..., tap : tap + tokens], 0) * weight[:, tap, None].to(dtype)
    return (total if activation is None else ACT2FN[activation](total)).to(hidden_states.dtype)


def _modules() -> list[ModuleType]:
    """All families' modules, once each is known to call what we replace in the way that we expect."""
    try:
        version = importlib.import_module("transformers").__version__
    except ImportError as error:
        raise PlatformError('transformers is missing; install it with: pip install "ssdnumba[transformers]"') from error
    modules = []
    for family in FAMILIES:
        problem = f"transformers {version} has a layout of {family} that ssdnumba does not know (5.17 is tested)"
        try:
            module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        except ImportError as error:
            raise PlatformError(f"{problem}: {error}") from error
        layers = (
            value for value in vars(module).values() if isinstance(value, type) and issubclass(value, torch.nn.Module)
        )
        called = {name for layer in layers for name in inspect.unwrap(layer.forward).__code__.co_names}
        for name, leading in _LEADING_PARAMETERS.items():
            function = _originals.get((module, name), getattr(module, name, None))
            if name not in called or not callable(function):
                raise PlatformError(f"{problem}: no layer calls {name}")
            if tuple(inspect.signature(function).parameters)[: len(leading)] != leading:
                raise PlatformError(f"{problem}: {name} does not start with ({', '.join(leading)})")
        modules.append(module)
    return modules


def enable() -> None:
    """For Mamba2, Bamba, GraniteMoeHybrid, FalconH1, Zamba2 and NemotronH. On an error nothing is changed."""
    for module in _modules():
        for name in _LEADING_PARAMETERS:
            _originals.setdefault((module, name), getattr(module, name))
        replacements: dict[str, Any] = {
            "mamba2_chunk_scan": _scan,
            "mamba2_selective_state_update": _step,
            "mamba2_split_conv1d_scan_combined": _not_fused,
        }
        if importlib.util.find_spec("causal_conv1d") is None:
            replacements["causal_conv1d_fn"] = functools.partial(_convolve, _originals[module, "causal_conv1d_fn"])
        vars(module).update(replacements)


def disable() -> None:
    """Put back what `enable()` replaced."""
    while _originals:
        (module, name), original = _originals.popitem()
        setattr(module, name, original)
