"""mamba-ssm 2.3's functions and causal-conv1d's, with their signatures. They need neither package, nor Triton.

`enable()` puts them under mamba-ssm's Mamba-2 and Mamba-3 layers, blocks and norms, and Megatron's `MambaMixer`.
"""

from ssdnumba_adapters._patches import Patcher
from ssdnumba_adapters.mamba_ssm.conv1d import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from ssdnumba_adapters.mamba_ssm.layers import mamba_ssm_patches, megatron_patches
from ssdnumba_adapters.mamba_ssm.mamba3 import mamba3_siso_combined
from ssdnumba_adapters.mamba_ssm.norms import layer_norm_fn, rms_norm_fn, rmsnorm_fn
from ssdnumba_adapters.mamba_ssm.scan import (
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
    selective_state_update,
)

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "disable",
    "enable",
    "layer_norm_fn",
    "mamba3_siso_combined",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_state_update",
]

_patcher = Patcher()


def enable() -> None:
    """For mamba-ssm's layers, and Megatron's if it is installed. It imports both."""
    disable()
    _patcher.apply(mamba_ssm_patches() | megatron_patches())


def disable() -> None:
    """Put back what `enable()` replaced."""
    _patcher.restore()
