"""Every operation in float64, one token at a time. Everything else is tested against it."""

from ssdnumba.reference.layer import add_rmsnorm, conv1d, mixer, rmsnorm
from ssdnumba.reference.mamba3 import mamba3
from ssdnumba.reference.scan import Scan, ssd, ssd_chunked

__all__ = ["Scan", "add_rmsnorm", "conv1d", "mamba3", "mixer", "rmsnorm", "ssd", "ssd_chunked"]
