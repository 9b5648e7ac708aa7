"""How a strip's state enters and leaves a piece: through the caller's tensors, or at a cut through the workspace."""

from ssdnumba.kernels.arguments import RELAY, SUMMARISE
from ssdnumba.kernels.hopper.config import Sweep, SweepArguments
from ssdnumba.kernels.schedule import NO_SLOT, Piece
from ssdnumba.kernels.sequences import state_of, strip_at
from ssdnumba.ptx.barriers import count_release, load_acquire
from ssdnumba.ptx.memory import set_global_float
from ssdnumba.ptx.registers import Floats
from ssdnumba.ptx.threads import elected, sync_warp
from ssdnumba.runtime.language import device
from ssdnumba.tiles.fragments import clear, load_matrix, store_matrix
from ssdnumba.tiles.sizes import TILE
from ssdnumba.tiles.tensor import Matrix, Tensor


@device
def _state_at(
    kernel: Sweep, args: SweepArguments, states: Tensor, lane: int, strip: int, row: int, slot: int
) -> Matrix:
    if slot == NO_SLOT:
        return state_of(states, args.heads, row, strip_at(args.heads, lane * kernel.strips + strip))
    slots = args.carry.states
    return Matrix(slots.at(slot, strip, 0, 0), slots.dtype, slots.strides[2], slots.strides[3], TILE, kernel.dstate)


@device
def receive_state(state: Floats, kernel: Sweep, args: SweepArguments, piece: Piece, strip: int) -> None:
    slot = piece.source_slot
    if slot != NO_SLOT and args.schedule.handover == RELAY:
        while load_acquire(args.carry.flags + 4 * slot) < 4 * kernel.strips:
            pass
    source = _state_at(kernel, args, args.initial, piece.lane, strip, piece.source_row, slot)
    if source.rows > 0:
        load_matrix(state, source)
    else:
        clear(state)


@device
def pass_on_state(state: Floats, kernel: Sweep, args: SweepArguments, piece: Piece, strip: int, decay: float) -> None:
    """Only a summary needs `decay`, which is that over all its tiles."""
    slot = piece.sink_slot
    if slot != NO_SLOT and args.schedule.handover == SUMMARISE and elected():
        set_global_float(args.carry.decays + 4 * (slot * kernel.strips + strip), decay)
    sink = _state_at(kernel, args, args.final, piece.lane, strip, piece.sink_row, slot)
    if sink.rows > 0:
        store_matrix(sink, state)
    if slot != NO_SLOT and args.schedule.handover == RELAY:
        sync_warp()
        if elected():
            count_release(args.carry.flags + 4 * slot)
