"""The kernel's variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, Kernel
from ssdnumba.dsl.tiles.tensor import DtParams, Tensor


@dataclass(frozen=True)
class Decode(Kernel):
    state: Element
    vectors: bool  # the state moves 16 bytes at a time, and A is the same along dstate
    starts_early: bool = False  # it can from sm_90 on

    entry = "ssdnumba.ops.decode.kernels.decode_step:decode_step"
    threads = 128
    blocks_per_sm = 4
    rows = 8  # of the state, in each thread

    @property
    def width(self) -> Count:
        """Consecutive values of a row in each thread."""
        return Count(16 // self.state.size if self.vectors else 1)


class DecodeArguments(NamedTuple):
    state: Tensor
    x: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor
    y: Tensor
    indices: Tensor
    dt_params: DtParams  # with dt as (batch, head, channel), and A as (head, channel, dstate)
    pool: int
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
    bc_in_pairs: int  # whether a word of B or C holds two neighbours
    lane_bits: int  # 2**lane_bits lanes share a row: from `rows` to 32
    warps_per_head: int
    warps: int
