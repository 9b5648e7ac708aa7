"""How a block gets its work range, and how a head tile's state enters and leaves a work tile."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, narrow
from ssdnumba.dsl.ptx.barriers import count_release, load_acquire, take_ticket
from ssdnumba.dsl.ptx.memory import set_global_float, set_global_word
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.sizes import TILE, WARP
from ssdnumba.dsl.tiles.tensor import Matrix, Sequences, Tensor
from ssdnumba.ops.scan.kernels.arguments import STREAM_K, SUMMARISE, Carry, Heads, Schedule, States
from ssdnumba.ops.scan.kernels.heads import head_tile_at, state_of
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT, WorkRange, WorkTile, continues, work_range_of


@device
def claim_work_range(schedule: Schedule, sequences: Sequences, carry: Carry) -> WorkRange:
    """By one warp. With work ranges dealt in order of arrival, a block waits only for one that already runs."""
    block = cuda.blockIdx.x
    if carry.tickets != 0:
        block = uniform(take_ticket(carry.tickets) if cuda.laneid == 0 else 0)
    work_range = work_range_of(schedule, sequences, block)
    if schedule.handover == SUMMARISE and cuda.laneid == 0:
        set_global_word(carry.flags + 4 * block, int(continues(work_range)))
    return work_range


class Handover(NamedTuple):
    """For the warpgroup that holds one head tile's state."""

    states: States
    heads: Heads
    way: int  # the schedule's `handover`
    head_tiles: int  # of the block
    head_tile: int

    @device
    def _state_at(self, pool: Tensor, bundle: int, row: int, slot: int) -> Matrix:
        if slot == NO_SLOT:
            return state_of(pool, self.heads, row, head_tile_at(self.heads, bundle * self.head_tiles + self.head_tile))
        slots = self.states.carry.states
        address, columns = slots.at(slot, self.head_tile, 0, 0), narrow(slots.strides[2] >> 2)
        return Matrix(address, slots.dtype, slots.strides[2], slots.strides[3], TILE, columns)

    @device
    def await_source(self, work: WorkTile) -> Matrix:
        """It is empty for a state of zeros."""
        if work.source_slot != NO_SLOT and self.way == STREAM_K:
            while load_acquire(self.states.carry.flags + 4 * work.source_slot) < 4 * self.head_tiles:
                pass
        return self._state_at(self.states.initial, work.bundle, work.source_row, work.source_slot)

    @device
    def sink(self, work: WorkTile) -> Matrix:
        return self._state_at(self.states.final, work.bundle, work.sink_row, work.sink_slot)

    @device
    def pass_on(self, work: WorkTile, decay: float) -> None:
        """Once the sink is written. Only a summary needs `decay`, which is that over all its chunks."""
        carry, slot, warp = self.states.carry, work.sink_slot, cuda.threadIdx.x // WARP & 3
        cuda.syncwarp()
        if slot != NO_SLOT and cuda.laneid == 0:
            if self.way == SUMMARISE:
                set_global_float(carry.decays + 16 * (slot * self.head_tiles + self.head_tile) + 4 * warp, decay)
            else:
                count_release(carry.flags + 4 * slot)
