"""What is known of a tensor without its address. Equal layouts share a plan."""

from typing import NamedTuple

from ssdnumba.dtypes import DType

HOST, META = -1, -2  # as devices. A meta tensor has a shape and no values
ALIGNMENT = 16  # the widest access of any kernel, in bytes


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: int  # a CUDA ordinal, HOST or META
    misalignment: int  # the address modulo ALIGNMENT
    writable: bool

    @property
    def byte_range(self) -> tuple[int, int]:
        """From the lowest byte to past the highest, relative to the address."""
        if 0 in self.shape:
            return 0, 0
        spans = [
            (size - 1) * stride * self.dtype.itemsize for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + self.dtype.itemsize

    @property
    def may_repeat_elements(self) -> bool:
        """False only if each axis steps over all that the faster ones cover."""
        covered = 1
        for stride, size in sorted((abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True)):
            if size > 1 and stride < covered:
                return 0 not in self.shape
            covered += (size - 1) * stride
        return False


Layouts = dict[str, Layout]


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def device_name(device: int) -> str:
    return {HOST: "the CPU", META: "the meta device"}.get(device, f"cuda:{device}")
