"""Where Mamba-3's running angles lie in global memory. The host fills this in without Numba.

A phase is an angle in turns. A token's is that at its chunk's start, plus what the chunk has added up to the token.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import Count, Pointer, device
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE
from ssdnumba.dsl.tiles.tensor import Tensor

RUN = Count(4)  # tokens whose phases of one angle lie together
TILE_ANGLES = TILE // 2  # each turns a pair of columns


class Phases(NamedTuple):
    """A packed sequence may end in a partial run and a partial chunk, so each is shifted by its own number."""

    # (batch, head, run, angle, token). For 16-bit tiles it is in fixed point, which is 80 times finer than bfloat16.
    added: Tensor
    starts: Tensor  # (batch, head, chunk, angle), float32. A NaN anywhere in the chunk shows here
    tiles: int  # of dstate, that have any angle. The angles that fill the last are 0

    @device
    def of_head(self, batch: int, head: int, shift: int) -> "Phases":
        added = Tensor(self.added.at(batch, head, shift, 0), self.added.dtype, self.added.strides)
        starts = Tensor(self.starts.at(batch, head, shift, 0), self.starts.dtype, self.starts.strides)
        return Phases(added, starts, self.tiles)

    @device
    def added_at(self, token: int, angle: int) -> Pointer:
        """`token` is the first of a run."""
        return self.added.at(0, 0, token // RUN.count, angle)

    @device
    def start_at(self, token: int, angle: int) -> Pointer:
        """`token` is the first of a chunk."""
        return self.starts.at(0, 0, token // CHUNK, angle)


class Rotation(NamedTuple):
    """What makes a head's k and q from its group's B and C."""

    phases: Phases
    B_bias: Tensor
    C_bias: Tensor
    heads_per_group: int
