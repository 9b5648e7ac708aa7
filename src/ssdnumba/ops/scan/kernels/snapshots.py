"""Finds the states that are wanted from inside a sequence. Each belongs to the chunk that has its last token."""

from ssdnumba.dsl.language import device, narrow, widen
from ssdnumba.dsl.tiles.elements import load_integer
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.ops.scan.kernels.arguments import Snapshots
from ssdnumba.ops.scan.kernels.schedule import WorkTile

NEVER = 2**31 - 1


@device
def snapshot_row(snapshots: Snapshots, index: int) -> int:
    return pool_row(snapshots.rows, index, snapshots.pool)


@device
def _sequence_of(snapshots: Snapshots, work: WorkTile) -> tuple[int, int]:
    """The start and the length of what the offsets count in."""
    if snapshots.row_tokens:
        return work.sequence * snapshots.row_tokens, snapshots.row_tokens
    return work.start, work.stop - work.start


@device
def snapshot_end(snapshots: Snapshots, work: WorkTile, index: int) -> int:
    """The first token that it lacks."""
    start, length = _sequence_of(snapshots, work)
    if not snapshots.rows.present():
        if index >= snapshots.pool:
            return NEVER
        return narrow(min(max(load_integer(snapshots.offsets, index + 1), widen(0)), widen(length)))
    if index != work.sequence or snapshot_row(snapshots, index) == NO_ROW:
        return NEVER
    tokens = load_integer(snapshots.offsets, index)
    return start + narrow(tokens) if 0 <= tokens <= length else NEVER


@device
def with_a_chunk(work: WorkTile) -> WorkTile:
    """Snapshots are taken in chunks, so an empty sequence gets one with no tokens."""
    return WorkTile(
        work.bundle, work.batch, work.start, work.stop, work.first_chunk, work.first_output_chunk,
        1 if work.start == work.stop else work.end_chunk,
        work.sequence, work.source_row, work.source_slot, work.sink_row, work.sink_slot,
    )  # fmt: skip


@device
def first_snapshot(snapshots: Snapshots, work: WorkTile) -> int:
    """That the work tile's outputs reach. The first chunk also takes those of no tokens."""
    token = work.tokens(work.first_output_chunk, reverse=False)[0]
    index, above = (work.sequence, work.sequence + 1) if snapshots.rows.present() else (0, snapshots.pool)
    if token == _sequence_of(snapshots, work)[0]:
        return index
    while index < above:
        middle = (index + above) >> 1
        if snapshot_end(snapshots, work, middle) <= token:
            index = middle + 1
        else:
            above = middle
    return index
