"""A ring of buffers between producers and consumers.

Both sides count their turns from 0, and turn t uses slot t mod depth. A slot has two barriers:
`full`, at which its producers arrive, and `empty`, at which its consumers do. One lane arrives for
its whole warp.
"""

from typing import NamedTuple

from ssdnumba.ptx.barriers import arrive, init_barrier, wait_for_phase
from ssdnumba.ptx.threads import elected, sync_warp
from ssdnumba.runtime.language import device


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
    def set_up(self, producers: int, consumers: int) -> None:
        """One thread does this, before the block meets."""
        for slot in range(self.depth):
            init_barrier(self.barriers + 16 * slot, producers)
            init_barrier(self.barriers + 16 * slot + 8, consumers)

    @device
    def wait_until_empty(self, turn: int) -> int:
        """Returns the slot. On the first lap this passes at once."""
        wait_for_phase(self.full_barrier(turn) + 8, ((turn // self.depth) & 1) ^ 1)
        return self.slot(turn)

    @device
    def publish(self, turn: int) -> None:
        _arrive_as_warp(self.full_barrier(turn))

    @device
    def wait_until_full(self, turn: int) -> int:
        wait_for_phase(self.full_barrier(turn), (turn // self.depth) & 1)
        return self.slot(turn)

    @device
    def release(self, turn: int) -> None:
        _arrive_as_warp(self.full_barrier(turn) + 8)


@device
def _arrive_as_warp(barrier: int) -> None:
    sync_warp()  # the other lanes' accesses must come before the arrival
    if elected():
        arrive(barrier)
