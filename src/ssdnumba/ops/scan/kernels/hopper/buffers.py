"""The chunk scan's shared memory: its tiles, the pipelines that guard them, and the queue of work tiles."""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import set_shared_quad, shared_memory, shared_quad
from ssdnumba.dsl.ptx.threads import elected, uniform
from ssdnumba.dsl.tiles.pipeline import Pipeline, PipelineState
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.dsl.tiles.swizzled import Tile
from ssdnumba.ops.scan.kernels.arguments import DECAYS_BYTES, Intervals
from ssdnumba.ops.scan.kernels.decay import Decays, chunk_decay_at, decays_at
from ssdnumba.ops.scan.kernels.heads import HeadTile
from ssdnumba.ops.scan.kernels.hopper.bundles import Bundle, BundleHeads
from ssdnumba.ops.scan.kernels.hopper.config import (
    MAX_OUTPUT_STAGES,
    MAX_STAGES,
    SAVE_INTERVAL,
    SCORE_STAGES,
    WORK_STAGES,
    WORK_TILE_BYTES,
    ChunkScan,
)
from ssdnumba.ops.scan.kernels.intervals import boundary_slot
from ssdnumba.ops.scan.kernels.schedule import WorkTile

QUEUE_OFFSET = 16 * (MAX_STAGES + SCORE_STAGES + 2 * MAX_OUTPUT_STAGES + WORK_STAGES)


class Inputs(NamedTuple):
    """One stage: the inputs of one chunk for one head tile, as (token, channel)."""

    B: Tile
    C: Tile
    x: Tile
    decays: Decays
    chunk_decay: int  # the address of 2**s_last


class Scores(NamedTuple):
    """What each token of a chunk gives to each output, for one head."""

    others: Tile  # (input token, output token); 0 on the diagonal and below. With mixed heads it is a triangle
    # A token's share in its own output, with D if that is per head. It stays float32: it often
    # dominates y, and then no other term averages its rounding away.
    diagonal: int


class Pipelines(NamedTuple):
    loads: Pipeline  # loader -> any prologue. Without one these are the inputs themselves
    inputs: Pipeline  # loader or prologue, and decay warp -> scores and consumers. It advances at every chunk
    scores: Pipeline  # scores -> consumers. It advances at every chunk with an output
    outputs: Pipeline  # consumers -> storer. It advances at those chunks too, and at each tile of a saved state
    gates: Pipeline  # scores -> consumers. z arrives in the buffer that y will leave from, and dy in that of g
    work_tiles: Pipeline  # loader -> all others


class Consumer(NamedTuple):
    """A consumer's place in its block, and in each pipeline."""

    head_tile: int  # of the block's
    head: int  # of the block's, that this warp's channels belong to
    inputs: PipelineState
    scores: PipelineState
    outputs: PipelineState
    gates: PipelineState

    @device
    def await_inputs(self, kernel: ChunkScan) -> Inputs:
        return inputs_at(kernel, self.inputs.wait(), self.head_tile, self.head)


@device
def pipelines_of(kernel: ChunkScan) -> Pipelines:
    inputs = shared_memory() + kernel.control_offset
    scores = inputs + 16 * MAX_STAGES
    outputs = scores + 16 * SCORE_STAGES
    gates = outputs + 16 * MAX_OUTPUT_STAGES
    work_tiles = gates + 16 * MAX_OUTPUT_STAGES
    loads = handover_at(kernel) + 4 if kernel.has_prologue else inputs
    return Pipelines(
        Pipeline(loads, kernel.stages), Pipeline(inputs, kernel.stages), Pipeline(scores, SCORE_STAGES),
        Pipeline(outputs, kernel.output_stages), Pipeline(gates, kernel.output_stages),
        Pipeline(work_tiles, WORK_STAGES),
    )  # fmt: skip


@device
def set_up_pipelines(kernel: ChunkScan) -> None:
    pipelines, consumers = pipelines_of(kernel), 4 * kernel.head_tiles
    decays, prologue = 1 + int(kernel.mixes_heads), 4 * int(kernel.has_prologue)
    if kernel.has_prologue:  # a stage comes back through `inputs`
        pipelines.loads.set_up(tma_threads=1, producer_warps=0, consumer_warps=prologue)
    pipelines.inputs.set_up(int(not prologue), producer_warps=decays + prologue, consumer_warps=4 + consumers)
    pipelines.scores.set_up(tma_threads=0, producer_warps=4, consumer_warps=consumers)
    pipelines.outputs.set_up(tma_threads=0, producer_warps=consumers, consumer_warps=1)
    pipelines.gates.set_up(tma_threads=1, producer_warps=0, consumer_warps=1)
    pipelines.work_tiles.set_up(tma_threads=0, producer_warps=1, consumer_warps=3 + 4 + consumers + prologue)


@device
def inputs_at(kernel: ChunkScan, stage: int, head_tile: int, head: int) -> Inputs:
    """Both count within the block."""
    B = Tile(shared_memory() + kernel.stages_offset + stage * kernel.stage_bytes, kernel.input_order)
    C, x = B.tile(kernel.state_tiles), B.tile(kernel.bc_tiles)
    decays = decays_at(x.tile(kernel.head_tiles).address + head * DECAYS_BYTES)
    return Inputs(B, C, x.tile(head_tile), decays, chunk_decay_at(decays, kernel.reverse))


@device
def record_at(kernel: ChunkScan, stage: int) -> int:
    return shared_memory() + kernel.stages_offset + stage * kernel.stage_bytes + kernel.record_offset


@device
def scores_at(kernel: ChunkScan, stage: int, head: int) -> Scores:
    index = stage * kernel.heads + head
    tile = Tile(shared_memory() + index * kernel.score_bytes, kernel.score_order)
    return Scores(tile, shared_memory() + kernel.diagonals_offset + index * 4 * CHUNK)


@device
def output_at(kernel: ChunkScan, stage: int, head_tile: int) -> Tile:
    return Tile(shared_memory() + kernel.outputs_offset, kernel.output_order).tile(
        stage * kernel.head_tiles + head_tile
    )


@device
def is_saved(kernel: ChunkScan, intervals: Intervals, work: WorkTile, chunk: int) -> bool:
    """Whether the state that enters this chunk is kept for the backward."""
    if not kernel.saves_states:
        return False
    chunks_before = ceil_div(work.stop - work.start, CHUNK) - chunk if kernel.reverse else chunk
    at_edge = intervals.has_final if kernel.reverse else intervals.has_initial
    return (intervals.length != 0) & (chunks_before % (SAVE_INTERVAL // CHUNK) == 0 if chunk else at_edge != 0)


@device
def saved_slot(kernel: ChunkScan, intervals: Intervals, work: WorkTile, chunk: int) -> int:
    token, count = work.tokens(chunk, kernel.reverse)
    edge = token + count if kernel.reverse else token
    return boundary_slot(intervals, work.sequence, work.batch, work.start, work.stop, edge)


@device
def gate_at(kernel: ChunkScan, stage: int, head_tile: int) -> Tile:
    return Tile(output_at(kernel, stage, head_tile).address, kernel.input_order)


@device
def _queue_at(kernel: ChunkScan, stage: int) -> int:
    return shared_memory() + kernel.control_offset + QUEUE_OFFSET + stage * WORK_TILE_BYTES


@device
def work_tile_count_at(kernel: ChunkScan) -> int:
    return _queue_at(kernel, WORK_STAGES)


@device
def handover_at(kernel: ChunkScan) -> int:
    return work_tile_count_at(kernel) + 4


@device
def post_work_tile(kernel: ChunkScan, position: int, work: WorkTile, bundle: Bundle) -> None:
    """With its bundle: if each role did those divisions, their code would crowd the instruction cache."""
    pipeline = pipelines_of(kernel).work_tiles
    address = _queue_at(kernel, pipeline.acquire(position))
    if elected():
        set_shared_quad(address, (work.bundle, work.batch, work.start, work.stop))
        set_shared_quad(address + 16, (work.first_chunk, work.first_output_chunk, work.end_chunk, work.sequence))
        set_shared_quad(address + 32, (work.source_row, work.source_slot, work.sink_row, work.sink_slot))
        (one, other), heads = bundle
        set_shared_quad(address + 48, (one.head, one.channel, one.group, 0))
        set_shared_quad(address + 64, (other.head, other.channel, other.group, 0))
        set_shared_quad(address + 80, (heads.first, heads.last, heads.total, heads.channel))
    pipeline.commit(position)


@device
def take_work_tile(kernel: ChunkScan, position: int) -> tuple[WorkTile, Bundle]:
    pipeline = pipelines_of(kernel).work_tiles
    address = _queue_at(kernel, pipeline.wait(position))
    bundle, batch, start, stop = shared_quad(address)
    first, first_output, end, sequence = shared_quad(address + 16)
    source_row, source_slot, sink_row, sink_slot = shared_quad(address + 32)
    one, other, heads = shared_quad(address + 48), shared_quad(address + 64), shared_quad(address + 80)
    pipeline.release(position)
    work = WorkTile(
        uniform(bundle), batch, start, stop, uniform(first), uniform(first_output), uniform(end), sequence,
        source_row, source_slot, sink_row, sink_slot,
    )  # fmt: skip
    head_tiles = HeadTile(one[0], one[1], one[2]), HeadTile(other[0], other[1], other[2])
    return work, Bundle(head_tiles, BundleHeads(heads[0], heads[1], heads[2], heads[3]))
