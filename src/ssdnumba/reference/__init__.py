"""Every operation in float64, one token at a time. Everything else is tested against it."""

from ssdnumba.reference.scan import Scan, ssd, ssd_chunked

__all__ = ["Scan", "ssd", "ssd_chunked"]
