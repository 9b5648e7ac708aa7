"""The chunk scan's consumers. Each is a warpgroup, and keeps one head tile's float32 state in registers."""

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import shared_word
from ssdnumba.dsl.ptx.registers import Floats, Words, counter, floats, words
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.fragments import (
    clear,
    fragment_row,
    load_matrix,
    round_into,
    store_matrix,
)
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE
from ssdnumba.ops.scan.kernels.handover import Handover
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    Consumer,
    handover_at,
    is_saved,
    pipelines_of,
    saved_slot,
    take_work_tile,
)
from ssdnumba.ops.scan.kernels.hopper.bundles import BundleHeads
from ssdnumba.ops.scan.kernels.hopper.chunk import advance_state, channel_skip, scan_chunk, take_snapshot
from ssdnumba.ops.scan.kernels.hopper.config import WARP_CHANNELS, ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.outputs import save_state
from ssdnumba.ops.scan.kernels.intervals import store_unit
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT
from ssdnumba.ops.scan.kernels.snapshots import first_snapshot, snapshot_end
from ssdnumba.ops.scan.kernels.units import round_in_unit, unit_of


@device
def scan_head_tile(kernel: ChunkScan, args: ChunkScanArguments, head_tile: int, work_tiles: int) -> None:
    state, rounded, pipelines = floats(kernel.state_values), words(kernel.state_pairs), pipelines_of(kernel)
    inputs, scores = PipelineState(pipelines.inputs, counter()), PipelineState(pipelines.scores, counter())
    outputs, gates = PipelineState(pipelines.outputs, counter()), PipelineState(pipelines.gates, counter())
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        head = _head_of_warp(kernel, args, bundle.heads, head_tile)
        consumer = Consumer(head_tile, head, inputs, scores, outputs, gates)
        skip = channel_skip(kernel, args, work.bundle, head_tile)
        if work.source_row != NO_ROW or work.source_slot != NO_SLOT:
            load_matrix(state, _handover(kernel, args, head_tile).await_source(work))
        else:
            clear(state)
        decay = 1.0
        for _ in range(work.first_chunk, work.first_output_chunk):
            decay *= advance_state(state, kernel, consumer)
        snapshot = first_snapshot(args.snapshots, work) if kernel.takes_snapshots else 0
        end = uniform(snapshot_end(args.snapshots, work, snapshot)) if kernel.takes_snapshots else 0
        for chunk in range(work.first_output_chunk, work.end_chunk):
            while kernel.takes_snapshots and end <= min(work.start + (chunk + 1) * CHUNK, work.stop):
                take_snapshot(state, kernel, args, consumer, work.bundle, snapshot, end - work.start - chunk * CHUNK)
                snapshot += 1
                end = uniform(snapshot_end(args.snapshots, work, snapshot))
            saves = is_saved(kernel, args.intervals, work, chunk)
            if kernel.makes_output:
                unit = _round_state(rounded, kernel, state, head_tile)
                if saves and kernel.carries_float16_gradient:
                    slot = saved_slot(kernel, args.intervals, work, chunk)
                    store_unit(args.intervals, slot, work.bundle * kernel.head_tiles + head_tile, 0, unit)
                scan_chunk(state, rounded, unit, kernel, consumer, skip, saves)
            else:
                if saves:
                    round_into(rounded, kernel.element, state)
                    save_state(rounded, kernel, consumer)
                advance_state(state, kernel, consumer)
        if work.sink_row != NO_ROW or work.sink_slot != NO_SLOT:
            handover = _handover(kernel, args, head_tile)
            store_matrix(handover.sink(work), state)
            handover.pass_on(work, decay)


@device
def _handover(kernel: ChunkScan, args: ChunkScanArguments, head_tile: int) -> Handover:
    return Handover(args.states, args.heads, shared_word(handover_at(kernel)), kernel.head_tiles, head_tile)


@device
def _head_of_warp(kernel: ChunkScan, args: ChunkScanArguments, heads: BundleHeads, head_tile: int) -> int:
    if not kernel.mixes_heads:
        return head_tile
    channel = heads.channel + head_tile * TILE + (fragment_row() & -WARP_CHANNELS)
    head = min(channel // args.headdim, heads.total - 1)
    return head if kernel.ungates else uniform(head)  # that variant would spill in its main loop


@device
def _round_state(rounded: Words, kernel: ChunkScan, state: Floats, head_tile: int) -> float:
    """Returns its unit."""
    if not kernel.carries_float16_gradient:
        round_into(rounded, kernel.element, state)
        return 1.0
    unit = unit_of(state, barrier=1 + head_tile, warpgroups=1)
    round_in_unit(rounded, state, unit)
    return unit
