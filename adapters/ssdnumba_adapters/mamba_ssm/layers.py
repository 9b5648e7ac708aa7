"""What `enable()` replaces in mamba-ssm and Megatron. Layers import functions by name, so it binds those names."""

import functools
import importlib
import sys
import warnings
from types import ModuleType
from typing import Any

import torch

from ssdnumba import PlatformError
from ssdnumba_adapters._patches import Patches, comes_from
from ssdnumba_adapters.mamba_ssm import conv1d, norms, scan
from ssdnumba_adapters.mamba_ssm.mamba3 import mamba3_patches
from ssdnumba_adapters.mamba_ssm.step import step_patches

_FUNCTIONS = {
    "causal_conv1d_fn": conv1d.causal_conv1d_fn,
    "causal_conv1d_update": conv1d.causal_conv1d_update,
    "causal_conv1d_update_cuda": conv1d.causal_conv1d_update,  # Megatron's name, where the plain one is its own
    "causal_conv1d_varlen_states": conv1d.causal_conv1d_varlen_states,
    "mamba_chunk_scan_combined": scan.mamba_chunk_scan_combined,
    "mamba_split_conv1d_scan_combined": scan.mamba_split_conv1d_scan_combined,
    "rmsnorm_fn": norms.rmsnorm_fn,
    "selective_state_update": scan.selective_state_update,
}
_PARTIAL_FUNCTIONS = {"layer_norm_fn": norms.layer_norm_fn, "rms_norm_fn": norms.rms_norm_fn}
_MODULES = (
    "modules.mamba2", "modules.mamba2_simple", "ops.triton.layernorm_gated",
    "modules.block", "models.mixer_seq_simple", "ops.triton.layer_norm",
)  # fmt: skip
_MAMBA_1 = "selective_scan_cuda"


class _MissingExtension(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise PlatformError(f"Mamba-1 needs mamba-ssm's compiled {_MAMBA_1}, which cannot be imported")


def _import_mamba_ssm() -> None:
    """It insists on Mamba-1's compiled extension, which Mamba-2 never calls."""
    try:
        importlib.import_module(_MAMBA_1)
    except ImportError:
        sys.modules[_MAMBA_1] = _MissingExtension(_MAMBA_1)
    try:
        if "mamba_ssm" not in sys.modules:  # a failed import leaves submodules, which a new package would not get
            for name in [name for name in sys.modules if name.startswith("mamba_ssm.")]:
                del sys.modules[name]
        importlib.import_module("mamba_ssm")
    finally:
        if isinstance(sys.modules[_MAMBA_1], _MissingExtension):
            del sys.modules[_MAMBA_1]


def _functions_in(module: ModuleType) -> Patches:
    """Those that are mamba-ssm's or causal-conv1d's, or missing. Anyone else's may have other layouts and keywords."""
    return {
        (module, name): _FUNCTIONS[name]
        for name, bound in vars(module).items()
        if name in _FUNCTIONS and (bound is None or comes_from(bound, "mamba_ssm", "causal_conv1d"))
    }


def _or_theirs(ours: Any, theirs: Any) -> Any:
    def norm(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(*arguments, **keywords)
        except norms.NotComputedError:
            return theirs(*arguments, **keywords)

    return norm


def _norms_in(module: ModuleType) -> Patches:
    """A layer with a mean or with dropout keeps mamba-ssm's kernel."""
    return {
        (module, name): _or_theirs(ours, bound)
        for name, ours in _PARTIAL_FUNCTIONS.items()
        if comes_from(bound := vars(module).get(name), "mamba_ssm")
    }


def _float32_states(layer: Any) -> Patches:
    """A 16-bit state is rounded at every token, and the heads with a long memory then drift."""
    allocate, get_states = layer.allocate_inference_cache, layer._get_states_from_cache

    @functools.wraps(allocate)
    def allocate_wide(*arguments: Any, **keywords: Any) -> Any:
        conv_state, state = allocate(*arguments, **keywords)
        return conv_state, state.to(torch.promote_types(state.dtype, torch.float32))

    @functools.wraps(get_states)
    def get_wide(self: Any, inference_params: Any, batch_size: int, *arguments: Any, **keywords: Any) -> Any:
        if self.layer_idx is not None and self.layer_idx not in (states := inference_params.key_value_memory_dict):
            states[self.layer_idx] = self.allocate_inference_cache(batch_size, max_seqlen=0)
        return get_states(self, inference_params, batch_size, *arguments, **keywords)

    return {(layer, "allocate_inference_cache"): allocate_wide, (layer, "_get_states_from_cache"): get_wide}


def mamba_ssm_patches() -> Patches:
    try:
        _import_mamba_ssm()
        mamba2, simple, gated, *with_norms = (importlib.import_module(f"mamba_ssm.{name}") for name in _MODULES)
    except ImportError as error:
        raise PlatformError(f"enable() needs mamba-ssm's layers, which cannot be imported: {error}") from error
    patches = _functions_in(mamba2) | _functions_in(simple) | _functions_in(gated) | _float32_states(mamba2.Mamba2)
    for module in with_norms:
        patches |= _norms_in(module)
    if mamba3 := sys.modules.get("mamba_ssm.modules.mamba3"):  # the releases that have it import it at once
        patches |= mamba3_patches(mamba3)
    return patches | step_patches(mamba2, gated)


def megatron_patches() -> Patches:
    try:
        module = importlib.import_module("megatron.core.ssm.mamba_mixer")
    except ImportError as error:
        if error.name not in ("megatron", "megatron.core"):
            warnings.warn(f"Megatron runs without ssdnumba: {error}", stacklevel=3)
        return {}
    if not getattr(module, "HAVE_MAMBA_SSM", True):
        warnings.warn("Megatron could not import mamba-ssm; call enable() before you import Megatron", stacklevel=3)
        return {}
    patches = _functions_in(module)
    if (module, "causal_conv1d_fn") in patches and hasattr(module, "is_causal_conv1d_min_version"):
        patches[module, "is_causal_conv1d_min_version"] = lambda *_, **__: True  # it asks before it packs sequences
    return patches
