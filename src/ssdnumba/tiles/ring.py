"""A ring of buffers between producers and consumers.

Both sides count their turns from 0, and turn t uses slot t mod depth. A slot has two barriers:
`full`, at which its producers arrive, and `empty`, at which its consumers do. Every lane arrives for
itself, which lets racecheck follow the order.
"""

from typing import NamedTuple

from ssdnumba.ptx.barriers import arrive, init_barrier, wait_for_phase
from ssdnumba.runtime.language import device
from ssdnumba.tiles.sizes import WARP


class Ring(NamedTuple):
    barriers: int  # 16 bytes for each slot
    depth: int

    @device
    def slot(self, turn: int) -> int:
        return turn % self.depth

    @device
    def full_barrier(self, turn: int) -> int:
        return self.barriers + 16 * self.slot(turn)

    @device
    def set_up(self, loaders: int, producers: int, consumers: int) -> None:
        """By one thread, before the block meets. Loaders are threads that arrive for TMA; the others are warps."""
        for slot in range(self.depth):
            init_barrier(self.barriers + 16 * slot, loaders + WARP * producers)
            init_barrier(self.barriers + 16 * slot + 8, WARP * consumers)

    @device
    def wait_until_empty(self, turn: int) -> int:
        """Returns the slot. On the first lap this passes at once."""
        wait_for_phase(self.full_barrier(turn) + 8, ((turn // self.depth) & 1) ^ 1)
        return self.slot(turn)

    @device
    def publish(self, turn: int) -> None:
        arrive(self.full_barrier(turn))

    @device
    def wait_until_full(self, turn: int) -> int:
        wait_for_phase(self.full_barrier(turn), (turn // self.depth) & 1)
        return self.slot(turn)

    @device
    def release(self, turn: int) -> None:
        arrive(self.full_barrier(turn) + 8)
