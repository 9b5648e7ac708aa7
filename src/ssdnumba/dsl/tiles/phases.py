"""The record that Mamba-3 keeps for each chunk of each head. The host sizes it, so there is no Numba here.

It has three float32 vectors over the chunk's tokens, and then the phases of each tile of dstate that has any angle.
A phase is an angle in turns: a token's is that at the chunk's start, plus what the chunk has added up to the token.

- The starts are float32. A NaN anywhere in the chunk shows in them.
- What is added lies as (run, angle, token of the run). For 16-bit tiles it is in fixed point, good to 5e-5 radians.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import Count, Pointer, device
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE
from ssdnumba.dsl.tiles.tensor import Tensor

RUN = Count(4)  # tokens
TILE_ANGLES = TILE // 2  # each turns a pair of columns. Those past the last angle are 0
# A token's weight in its own output, that in the later ones, and the running sum of the log decays, in base 2.
OWN_DT, DT, LOG_DECAY, VECTORS_BYTES = range(0, 16 * CHUNK, 4 * CHUNK)
STARTS_BYTES = 4 * TILE_ANGLES


@device
def starts_offset(tile: int, size: int) -> int:
    """`size` is that of the tiles' elements. With the number of tiles this is the record's own size."""
    return VECTORS_BYTES + tile * (STARTS_BYTES + CHUNK * TILE_ANGLES * size)


@device
def run_offset(token: int, angle: int, size: int) -> int:
    """Within one tile's values. `token` counts from the chunk's start."""
    return ((token & -RUN.count) * TILE_ANGLES + angle * RUN.count) * size


@device
def added_offset(tile: int, token: int, angle: int, size: int) -> int:
    return starts_offset(tile, size) + STARTS_BYTES + run_offset(token, angle, size)


class Phases(NamedTuple):
    records: Tensor  # (batch, head, chunk), with the tiles' dtype
    tiles: int

    @device
    def record_at(self, batch: int, head: int, chunk: int) -> Pointer:
        return self.records.at(batch, head, chunk, 0)


class Rotation(NamedTuple):
    """What makes a head's k and q from its group's B and C."""

    phases: Phases
    B_bias: Tensor
    C_bias: Tensor
