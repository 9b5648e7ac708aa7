"""Writes the states that a chunk scan does not reach: those in padding, and the snapshots of empty sequences."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, widen
from ssdnumba.dsl.ptx.memory import global_float_if
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import load_element, load_integer, store_element
from ssdnumba.dsl.tiles.sequences import NO_ROW, extent_of
from ssdnumba.ops.scan.kernels.arguments import Documents, Snapshots
from ssdnumba.ops.scan.kernels.config import FillStates, FillStatesArguments
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT, WorkTile
from ssdnumba.ops.scan.kernels.snapshots import NEVER, snapshot_end, snapshot_row
from ssdnumba.plan.kernels.config import PADDING_MARK


def fill_states(kernel: FillStates, args: FillStatesArguments) -> None:
    join_earlier_kernels(kernel)
    index, head, rows = cuda.blockIdx.x // args.nheads, cuda.blockIdx.x % args.nheads, args.documents.rows
    pool, row, initial_row = args.final, NO_ROW, NO_ROW
    if index >= args.finals:
        pool = args.snapshots.states
        row, initial_row = _unscanned_snapshot(args.snapshots, args.documents, index - args.finals)
    elif _ends_in_padding(args.documents, index, rows.tokens):
        row = extent_of(rows, index).final_row
    for place in range(cuda.threadIdx.x, 0 if row == NO_ROW else args.headdim * args.dstate, kernel.threads):
        channel, column = place // args.dstate, place % args.dstate
        source = args.initial.at(initial_row, head, channel, column)
        value = load_element(source, args.initial.dtype, initial_row != NO_ROW)
        store_element(pool.at(row, head, channel, column), pool.dtype, True, value)


@device
def _unscanned_snapshot(snapshots: Snapshots, documents: Documents, index: int) -> tuple[int, int]:
    """Its row, or none if the scan took it. Then the row of the initial state that it gets, or none for zeros."""
    is_checkpoint = snapshots.rows.present()
    batch = index if is_checkpoint else 0
    extent = extent_of(documents.rows, batch)
    whole_row = WorkTile(0, batch, 0, documents.rows.tokens, 0, 0, 0, batch, NO_ROW, NO_SLOT, NO_ROW, NO_SLOT)
    end = snapshot_end(snapshots, whole_row, index)
    if end == NEVER or extent.padding:
        return NO_ROW, NO_ROW
    is_empty = not is_checkpoint and load_integer(snapshots.offsets, index) >= end
    if not (is_empty or _ends_in_padding(documents, batch, max(1, end))):
        return NO_ROW, NO_ROW
    return snapshot_row(snapshots, index), extent.initial_row if is_checkpoint and end == 0 else NO_ROW


@device
def _ends_in_padding(documents: Documents, batch: int, tokens: int) -> bool:
    last = widen(batch) * documents.rows.tokens + tokens - 1
    return global_float_if(documents.marks != 0, documents.marks + 4 * last) == PADDING_MARK
