"""Makes the Mamba-2 layers of `transformers` use ssdnumba, whether a model is made before or after `enable()`.

A layer gets a `forward` that makes one call of ours. Where that cannot serve, the layer's own code runs. It
looks up its scan, step and convolution among its module's globals at every call, so those are rebound too.
"""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from types import CodeType, ModuleType

from ssdnumba.errors import PlatformError
from ssdnumba_adapters import _layer_parts
from ssdnumba_adapters._documents import marking_documents, remembering_markers
from ssdnumba_adapters._layer import fused_forward
from ssdnumba_adapters._patches import Patcher, Patches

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

_patcher = Patcher()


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
        (module, "mamba2_chunk_scan"): _layer_parts.scan,
        (module, "mamba2_selective_state_update"): _layer_parts.step,
        (module, "mamba2_split_conv1d_scan_combined"): _layer_parts.not_fused,
        (module, "causal_conv1d_fn"): _layer_parts.convolve,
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
