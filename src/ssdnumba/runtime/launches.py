"""What a plan may ask for. Its addresses are symbolic, so one list serves many calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ssdnumba.dsl.language import Address, Kernel
from ssdnumba.layout import Layout

WORKSPACE = "workspace"  # the name of the buffer that a plan owns


class Launch(NamedTuple):
    purpose: str
    kernel: Kernel
    blocks: int
    arguments: tuple[Any, ...]  # the named tuple in the kernel's signature
    threads: int = 0  # of a block, if fewer than the kernel's most

    def __str__(self) -> str:
        kernel = self.kernel
        size = f"grid {self.blocks} x {self.threads or kernel.threads} threads, {kernel.shared_bytes} B shared"
        return f"kernel {kernel.name}: {self.purpose} ({size})"


@dataclass(frozen=True)
class Clear:
    purpose: str
    target: Address
    size: int

    def __str__(self) -> str:
        return f"memset: {self.purpose} ({self.size} B)"


@dataclass(frozen=True)
class Upload:
    source: str
    layout: Layout  # of that tensor, which holds integers on the host
    target: Address  # of a dense copy in int64

    def __str__(self) -> str:
        return f"copy of {self.source} from the host ({math.prod(self.layout.shape)} values)"


@dataclass(frozen=True)
class HostCall:
    """`function(*constants, arrays)`, with the tensors as NumPy arrays by name."""

    function: Callable[..., None]
    constants: tuple[Any, ...]
    tensors: dict[str, tuple[Address, Layout]]


AnyLaunch = Launch | Clear | Upload
