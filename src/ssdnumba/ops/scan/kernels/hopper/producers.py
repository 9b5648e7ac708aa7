"""The chunk scan's producers, its first warpgroup. Each of its warps moves one kind of data."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import TensorMap, device
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.barriers import arrive_expecting, fence_for_async_readers, take_ticket
from ssdnumba.dsl.ptx.memory import set_global_half_if, set_global_word
from ssdnumba.dsl.ptx.registers import counter, floats, words
from ssdnumba.dsl.ptx.threads import elected, uniform, wait_for_earlier_kernels
from ssdnumba.dsl.ptx.tma import Coordinates, commit_stores, load_box, store_box, wait_until_stores_have_read
from ssdnumba.dsl.tiles.boxes import Rows, corner, rows_from, rows_of
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES, WARP
from ssdnumba.ops.scan.kernels.arguments import SUMMARISE, Heads
from ssdnumba.ops.scan.kernels.decay import (
    LANE_TOKENS,
    RAW_WORDS,
    deferred_log,
    fetch_dt,
    fill_log_decays,
    head_params,
    store_decays,
    sum_logs,
)
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    gate_at,
    inputs_at,
    is_saved,
    output_at,
    pipelines_of,
    post_work_tile,
    saved_slot,
    take_work_tile,
)
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.schedule import (
    NO_SLOT,
    PADDING,
    WorkRange,
    WorkTile,
    continues,
    work_range_of,
    work_tile_at,
)

HeadTiles = tuple[HeadTile, HeadTile]


@device
def _head_tiles_of(kernel: ChunkScan, heads: Heads, work: WorkTile) -> HeadTiles:
    first = work.bundle * kernel.head_tiles
    return head_tile_at(heads, first), head_tile_at(heads, first + kernel.head_tiles - 1)


@device
def _rows_of_chunk(kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, chunk: int) -> Rows:
    token, count = work.tokens(chunk, kernel.reverse)
    return rows_of(args.sequences.packed(), work.batch, token, count)


@device
def claim_work_range(args: ChunkScanArguments) -> WorkRange:
    block, sequences = cuda.blockIdx.x, args.sequences
    has_indices = sequences.packed() or sequences.initial_rows.present() or sequences.final_rows.present()
    if has_indices or args.carry.flags != 0:
        wait_for_earlier_kernels()
    # With work ranges dealt in order of arrival, a block waits only for one that already runs.
    if args.carry.tickets != 0:
        block = uniform(take_ticket(args.carry.tickets) if cuda.laneid == 0 else 0)
    work_range = work_range_of(args.schedule, args.sequences, block)
    if args.schedule.handover == SUMMARISE and elected():
        set_global_word(args.carry.flags + 4 * block, int(continues(work_range)))
    return work_range


@device
def load_inputs(kernel: ChunkScan, args: ChunkScanArguments, work_range: WorkRange, work_tiles: int) -> None:
    """Find each work tile, tell the other warps, and load its x, B and C."""
    inputs = PipelineState(pipelines_of(kernel).inputs, counter())
    for index in range(work_tiles):
        work = work_tile_at(args.schedule, args.sequences, work_range, index)
        head_tiles = _head_tiles_of(kernel, args.heads, work)
        wait_for_earlier_kernels()  # no other warp touches memory before it has a work tile
        if work.sequence == PADDING:
            _write_zeros(kernel, args, work, head_tiles)
            work = WorkTile(0, 0, 0, 0, 0, 0, 0, 0, NO_ROW, NO_SLOT, NO_ROW, NO_SLOT)
        post_work_tile(kernel, index, work)
        for chunk in range(work.first_chunk, work.end_chunk):
            _load_stage(kernel, args, work, head_tiles, chunk, inputs.position())
            inputs.advance()


@device
def _load_stage(
    kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, head_tiles: HeadTiles, chunk: int, position: int
) -> None:
    pipeline, order, rows = pipelines_of(kernel).inputs, kernel.input_order, _rows_of_chunk(kernel, args, work, chunk)
    needs_C = kernel.makes_output and chunk >= work.first_output_chunk
    inputs, full = inputs_at(kernel, pipeline.acquire(position), 0), pipeline.full_barrier(position)
    if elected():
        arrive_expecting(full, TILE_BYTES * (kernel.head_tiles + kernel.state_tiles * (2 if needs_C else 1)))
        for i in range(kernel.head_tiles):
            at = corner(order, rows, head_tiles[i].head, head_tiles[i].channel)
            load_box(inputs.x.tile(i).address, args.maps.x, at, full)
        for i in range(kernel.state_tiles):
            at = corner(order, rows, head_tiles[0].group, i * TILE)
            load_box(inputs.B.tile(i).address, args.maps.B, at, full)
            if needs_C:
                load_box(inputs.C.tile(i).address, args.maps.C, at, full)


@device
def _write_zeros(kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, head_tiles: HeadTiles) -> None:
    if not kernel.makes_output:
        return
    stop = min(work.stop, work.start + work.end_chunk * CHUNK)  # zeros need no order, so also in reverse
    for token in range(work.start + work.first_output_chunk * CHUNK, stop):
        for i in range(kernel.head_tiles):
            for half in range(TILE // WARP):
                channel = head_tiles[i].channel + half * WARP + cuda.laneid
                address = args.y.at(work.batch, token, head_tiles[i].head, channel)
                set_global_half_if(channel < args.heads.headdim, address, 0)


@device
def sum_decays(kernel: ChunkScan, args: ChunkScanArguments, work_tiles: int, rank: int) -> None:
    """Turn dt into each stage's decays, half a warp for each head tile. Two such warps take turns."""
    raw, arrived, dt = words(RAW_WORDS), words(RAW_WORDS), floats(LANE_TOKENS)
    sums, to_end = floats(LANE_TOKENS), floats(LANE_TOKENS)  # float64 would wait for the tensor cores' pipe
    pipeline, dt_params, stride = pipelines_of(kernel).inputs, args.dt_params, kernel.decay_warps
    head_tile = min(cuda.laneid >> 4, kernel.head_tiles - 1)
    position, chunks_before = rank, 0
    for index in range(work_tiles):
        work = take_work_tile(kernel, index)
        head = head_tile_at(args.heads, work.bundle * kernel.head_tiles + head_tile).head
        first = work.first_chunk + position - chunks_before
        token, count = work.tokens(first, kernel.reverse)
        fetch_dt(raw, dt_params, work.batch, head, token, count)
        constants = head_params(dt_params, work.batch, head)
        for chunk in range(first, work.end_chunk, stride):
            for i in range(len(raw)):
                arrived[i] = opaque(raw[i])
            token, next_count = work.tokens(chunk + stride, kernel.reverse)
            fetch_dt(raw, dt_params, work.batch, head, token, next_count)  # the arithmetic below hides its latency
            fill_log_decays(dt, sums, arrived, dt_params, constants, count)
            sum_logs(sums, to_end, kernel.is_float16)
            count = next_count
            deferred = deferred_log(sums) if kernel.carries_float16_gradient else 0.0
            inputs = inputs_at(kernel, pipeline.acquire(position), head_tile)
            if cuda.laneid < 16 * kernel.head_tiles:
                store_decays(inputs.decays, dt, sums, to_end, deferred, kernel.reverse)
            pipeline.commit(position)
            position += stride
        chunks_before += work.end_chunk - work.first_chunk


@device
def store_outputs(kernel: ChunkScan, args: ChunkScanArguments, work_tiles: int) -> None:
    outputs, order = PipelineState(pipelines_of(kernel).outputs, counter()), kernel.output_order
    for index in range(work_tiles):
        work = take_work_tile(kernel, index)
        one, other = _head_tiles_of(kernel, args.heads, work)
        for chunk in range(work.first_output_chunk, work.end_chunk):
            if is_saved(kernel, args.intervals, work, chunk):
                slot = saved_slot(kernel, args.intervals, work, chunk)
                for part in range(kernel.state_tiles):
                    first = corner(order, rows_from(slot, one.channel), one.head, part * TILE)
                    second = corner(order, rows_from(slot, other.channel), other.head, part * TILE)
                    _store_head_tiles(kernel, args.maps.saved, outputs, first, second)
            if kernel.makes_output:
                rows = _rows_of_chunk(kernel, args, work, chunk)
                first = corner(order, rows, one.head, one.channel)
                second = corner(order, rows, other.head, other.channel)
                _store_head_tiles(kernel, args.maps.y, outputs, first, second)


@device
def _store_head_tiles(
    kernel: ChunkScan, tensor: TensorMap, outputs: PipelineState, first: Coordinates, second: Coordinates
) -> None:
    stage = outputs.wait()
    if elected():
        fence_for_async_readers()  # here and not in the writers, whose time is dearer
        store_box(output_at(kernel, stage, 0).address, tensor, first)
        if kernel.head_tiles == 2:
            store_box(output_at(kernel, stage, 1).address, tensor, second)
        commit_stores()
        wait_until_stores_have_read()
    outputs.release()


@device
def load_gates(kernel: ChunkScan, args: ChunkScanArguments, work_tiles: int) -> None:
    pipelines = pipelines_of(kernel)
    outputs = PipelineState(pipelines.outputs, counter())
    for index in range(work_tiles):
        work = take_work_tile(kernel, index)
        head_tiles = _head_tiles_of(kernel, args.heads, work)
        for chunk in range(work.first_output_chunk, work.end_chunk):
            rows = _rows_of_chunk(kernel, args, work, chunk)
            stage, full = outputs.acquire(), pipelines.gates.full_barrier(outputs.position())
            if elected():
                arrive_expecting(full, TILE_BYTES * kernel.head_tiles)
                for i in range(kernel.head_tiles):
                    at = corner(kernel.input_order, rows, head_tiles[i].head, head_tiles[i].channel)
                    load_box(gate_at(kernel, stage, i).address, args.maps.z, at, full)
            outputs.advance()
