"""Mamba-2's SSD scan for NVIDIA Hopper, other GPUs and the CPU, on any DLPack tensor."""

from ssdnumba import reference
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError, SSDError
from ssdnumba.introspection import explain, precompile
from ssdnumba.ops.cumsum.api import cumsum
from ssdnumba.ops.decode.api import ssd_step
from ssdnumba.ops.scan.api import ssd, ssd_backward, ssd_chunked
from ssdnumba.ops.scan.spec import Gradients
from ssdnumba.runtime.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Gradients",
    "Plan",
    "PlatformError",
    "SSDError",
    "cumsum",
    "explain",
    "precompile",
    "reference",
    "ssd",
    "ssd_backward",
    "ssd_chunked",
    "ssd_step",
]
