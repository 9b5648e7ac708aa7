"""Mamba-2's and Mamba-3's kernels for NVIDIA Hopper, other GPUs and the CPU, on any DLPack tensor."""

from ssdnumba import reference
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError, SSDError
from ssdnumba.introspection import explain, precompile
from ssdnumba.ops.conv1d.api import conv1d, conv1d_backward, conv1d_step
from ssdnumba.ops.conv1d.spec import Conv1dGradients
from ssdnumba.ops.cumsum.api import cumsum
from ssdnumba.ops.decode.api import ssd_flush, ssd_step, step_buffer
from ssdnumba.ops.mamba3.api import mamba3, mamba3_backward, mamba3_step
from ssdnumba.ops.mamba3.spec import Mamba3Gradients, Mamba3State
from ssdnumba.ops.mixer.api import mixer, mixer_backward, mixer_flush, mixer_step
from ssdnumba.ops.mixer.spec import MixerGradients
from ssdnumba.ops.pool.api import MixerPool
from ssdnumba.ops.rmsnorm.api import add_rmsnorm, add_rmsnorm_backward, rmsnorm, rmsnorm_backward
from ssdnumba.ops.rmsnorm.spec import AddRMSNormGradients, RMSNormGradients
from ssdnumba.ops.scan.api import ssd, ssd_backward, ssd_chunked
from ssdnumba.ops.scan.spec import Gradients, GradientsWithDecay
from ssdnumba.runtime.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "AddRMSNormGradients",
    "ArgumentError",
    "ArgumentTypeError",
    "Conv1dGradients",
    "Gradients",
    "GradientsWithDecay",
    "Mamba3Gradients",
    "Mamba3State",
    "MixerGradients",
    "MixerPool",
    "Plan",
    "PlatformError",
    "RMSNormGradients",
    "SSDError",
    "add_rmsnorm",
    "add_rmsnorm_backward",
    "conv1d",
    "conv1d_backward",
    "conv1d_step",
    "cumsum",
    "explain",
    "mamba3",
    "mamba3_backward",
    "mamba3_step",
    "mixer",
    "mixer_backward",
    "mixer_flush",
    "mixer_step",
    "precompile",
    "reference",
    "rmsnorm",
    "rmsnorm_backward",
    "ssd",
    "ssd_backward",
    "ssd_chunked",
    "ssd_flush",
    "ssd_step",
    "step_buffer",
]
