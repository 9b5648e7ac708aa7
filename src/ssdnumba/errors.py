"""Every error that ssdnumba raises on purpose."""


class SSDError(Exception):
    """The base of all ssdnumba errors."""


class ArgumentError(SSDError, ValueError):
    """An argument has a wrong shape, device or value."""


class ArgumentTypeError(SSDError, TypeError):
    """An argument is not a tensor, or has a dtype that cannot be used."""


class PlatformError(SSDError, RuntimeError):
    """The GPU, its driver or the compiler is missing, or refused the work."""


class GpuMemoryError(PlatformError, MemoryError):
    """The GPU has no room for a kernel or a buffer of ours."""
