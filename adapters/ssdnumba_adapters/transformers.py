"""Makes the Mamba-2 layers of `transformers` use ssdnumba, whether a model is made before or after `enable()`.

A layer gets a `forward` that makes one call of ours. Where that cannot serve, the layer's own code runs. It
looks up its scan, step and convolution among its module's globals at every call, so those are rebound too.
"""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import PlatformError
from ssdnumba.spec.common import WIDTHS
from ssdnumba.spec.options import ACTIVATIONS, NO_LIMIT
from ssdnumba_adapters._causal_conv1d import causal_conv1d_fn
from ssdnumba_adapters._documents import marking_documents, numbered, remembering_markers
from ssdnumba_adapters._layer import fused_forward
from ssdnumba_adapters._patches import Patcher, Patches
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined
from ssdnumba_adapters.torch import ssd_step

__all__ = ["disable", "enable"]

FAMILIES = {  # the prefix of its models' names, and its layer
    "mamba2": ("Mamba2", "Mamba2Mixer"),
    "bamba": ("Bamba", "BambaMixer"),
    "granitemoehybrid": ("GraniteMoeHybrid", "GraniteMoeHybridMambaLayer"),
    "falcon_h1": ("FalconH1", "FalconH1Mixer"),
    "zamba2": ("Zamba2", "Zamba2MambaMixer"),
    "nemotron_h": ("NemotronH", "NemotronHMamba2Mixer"),
}
# What the layers pass by position.
_LEADING_PARAMETERS = {
    "mamba2_chunk_scan": ("hidden_states", "dt", "A", "B", "C", "chunk_size"),
    "mamba2_selective_state_update": ("state", "hidden_states", "dt", "A", "B", "C", "D"),
    "mamba2_split_conv1d_scan_combined": ("zxbcdt",),
    "causal_conv1d_fn": ("hidden_states", "weight", "bias", "activation"),
}
_SCAN_KEYWORDS = ("D", "z", "dt_bias", "initial_states", "dt_softplus", "dt_limit", "return_final_states")

_patcher = Patcher()


def _scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **keywords: Any) -> Any:
    """Calls carry the whole model's keywords, most of which are not for the scan."""
    ours = {name: keywords[name] for name in _SCAN_KEYWORDS if name in keywords}
    if ours.get("initial_states") is not None and torch.is_grad_enabled():
        ours["initial_states"] = ours["initial_states"].clone()  # the cache overwrites it before the backward
    if (seq_idx := keywords.get("seq_idx")) is not None:
        # Draft tokens at the end are stepped through, and not scanned.
        ours["seq_idx"] = seq_idx[:, : x.shape[1]].to(x.device).expand(len(x), -1)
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
) -> Any:
    if not (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (state, x, dt, A, B, C, D, dt_bias, z))
    ):
        return ssd_step(state, x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=NO_LIMIT)
    # The step has no gradient, so scan one token. The layers expand dt, A and dt_bias from one value for each head.
    y, final = mamba_chunk_scan_combined(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D,
        z=None if z is None else z[:, None], dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state.clone(), dt_softplus=dt_softplus, dt_limit=NO_LIMIT, return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return torch.squeeze(y, 1)


def _not_fused(*_: Any, **__: Any) -> None:
    """The layer then goes on to its separate convolution, scan and norm."""


def _convolve(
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


def _names_inside(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a module's functions and methods use."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from inner.co_names
            yield from _names_inside(inner)


def _check_layout(module: ModuleType) -> None:
    # From the module's own code, because decorators hide that of its functions.
    called = set(_names_inside(compile(inspect.getsource(module), module.__name__, "exec")))
    for name, leading in _LEADING_PARAMETERS.items():
        if name not in called or not callable(function := getattr(module, name, None)):
            raise PlatformError(f"no layer calls {name}")
        parameters = inspect.signature(getattr(function, "forward", function)).parameters  # `kernels` makes it a module
        if tuple(parameters)[: len(leading)] != leading:
            raise PlatformError(f"{name} does not start with ({', '.join(leading)})")


def _patches_for(family: str, prefix: str, layer_name: str) -> Patches:
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    _check_layout(module)
    stack, head = getattr(module, f"{prefix}Model"), getattr(module, f"{prefix}ForCausalLM")
    patches: Patches = {
        (module, "mamba2_chunk_scan"): _scan,
        (module, "mamba2_selective_state_update"): _step,
        (module, "mamba2_split_conv1d_scan_combined"): _not_fused,
        (module, "causal_conv1d_fn"): _convolve,
    }
    try:
        layer = getattr(module, layer_name)
        patches[layer, "forward"] = fused_forward(module, layer)
    except (AttributeError, PlatformError) as error:
        warnings.warn(f"ssdnumba does not know the layer of {family} ({error}), so its norm is torch's", stacklevel=3)
    # PEFT calls `forward` itself, and accelerate may have bound the old one to a model already.
    for name in ("forward", "__call__"):
        patches[stack, name] = marking_documents(getattr(stack, name), stack.forward)
        if family == "mamba2":
            patches[head, name] = remembering_markers(getattr(head, name))
    return patches


def enable() -> None:
    """For Mamba2, Bamba, GraniteMoeHybrid, FalconH1, Zamba2 and NemotronH.

    A family whose code is not as expected is left alone, with a warning. If all are, that is an error.
    """
    try:
        version = importlib.import_module("transformers").__version__
    except ImportError as error:
        raise PlatformError(f'{error}; install transformers with: pip install "ssdnumba[transformers]"') from error
    disable()
    patches: Patches = {}
    problems = []
    for family, names in FAMILIES.items():
        try:
            patches |= _patches_for(family, *names)
        except (ImportError, AttributeError, OSError, PlatformError) as error:
            problems.append(f"transformers {version} has a layout of {family} that ssdnumba does not know: {error}")
    if not patches:
        raise PlatformError("\n".join(problems))
    for problem in problems:
        warnings.warn(f"{problem}. That family runs without ssdnumba, and its packed documents may mix", stacklevel=2)
    _patcher.apply(patches)


def disable() -> None:
    """Put back what `enable()` replaced."""
    _patcher.restore()
