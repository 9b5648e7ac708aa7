"""How a head tile's state enters and leaves a work tile: through the caller's tensors, or the workspace."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.barriers import count_release, load_acquire
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.ptx.threads import elected
from ssdnumba.dsl.tiles.fragments import clear, load_matrix, store_matrix
from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.ops.scan.kernels.arguments import STREAM_K, SUMMARISE
from ssdnumba.ops.scan.kernels.heads import head_tile_at, state_of
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT, WorkTile


@device
def _state_at(
    kernel: ChunkScan, args: ChunkScanArguments, states: Tensor, bundle: int, head_tile: int, row: int, slot: int
) -> Matrix:
    if slot == NO_SLOT:
        return state_of(states, args.heads, row, head_tile_at(args.heads, bundle * kernel.head_tiles + head_tile))
    slots = args.carry.states
    return Matrix(slots.at(slot, head_tile, 0, 0), slots.dtype, slots.strides[2], slots.strides[3], TILE, kernel.dstate)


@device
def receive_state(state: Floats, kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, head_tile: int) -> None:
    slot = work.source_slot
    if slot != NO_SLOT and args.schedule.handover == STREAM_K:
        while load_acquire(args.carry.flags + 4 * slot) < 4 * kernel.head_tiles:
            pass
    source = _state_at(kernel, args, args.initial, work.bundle, head_tile, work.source_row, slot)
    if source.rows > 0:
        load_matrix(state, source)
    else:
        clear(state)


@device
def pass_on_state(
    state: Floats, kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, head_tile: int, decay: float
) -> None:
    """Only a summary needs `decay`, which is that over all its chunks."""
    slot = work.sink_slot
    if slot != NO_SLOT and args.schedule.handover == SUMMARISE and elected():
        set_global_float(args.carry.decays + 4 * (slot * kernel.head_tiles + head_tile), decay)
    sink = _state_at(kernel, args, args.final, work.bundle, head_tile, work.sink_row, slot)
    if sink.rows > 0:
        store_matrix(sink, state)
    if slot != NO_SLOT and args.schedule.handover == STREAM_K:
        cuda.syncwarp()
        if elected():
            count_release(args.carry.flags + 4 * slot)
