"""The kernel's variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Kernel
from ssdnumba.dsl.tiles.tensor import Tensor


@dataclass(frozen=True)
class Rates(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.mixer.kernels.rates:rates"
    threads = 128


class RatesArguments(NamedTuple):
    A_log: Tensor
    factor: Tensor
    out: Tensor
    nheads: int
