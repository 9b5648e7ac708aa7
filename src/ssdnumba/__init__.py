"""Mamba-2's SSD scan for NVIDIA Hopper, other GPUs and the CPU, on any DLPack tensor."""

from ssdnumba import reference
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError, SSDError
from ssdnumba.ops.backward import Gradients, ssd_backward
from ssdnumba.ops.chunked import ssd_chunked
from ssdnumba.ops.cumsum import cumsum
from ssdnumba.ops.ssd import explain, ssd
from ssdnumba.ops.step import ssd_step
from ssdnumba.plan.plan import Plan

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
    "reference",
    "ssd",
    "ssd_backward",
    "ssd_chunked",
    "ssd_step",
]
