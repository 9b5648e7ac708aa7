"""The chunk scan's producers, its first warpgroup. Each of its warps moves one kind of data."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import TensorMap, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.barriers import arrive_expecting, fence_for_async_readers
from ssdnumba.dsl.ptx.memory import prefetch, set_global_quad
from ssdnumba.dsl.ptx.registers import counter, floats, words
from ssdnumba.dsl.ptx.threads import elected, wait_for_earlier_kernels
from ssdnumba.dsl.ptx.tma import (
    Coordinates,
    commit_stores,
    load_box,
    load_bytes,
    store_box,
    wait_until_stores_have_read,
)
from ssdnumba.dsl.tiles.boxes import Rows, corner, rows_from, rows_of
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.sequences import NO_ROW, chunk_in_row
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES, WARP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.ops.scan.kernels.arguments import Heads, Schedule
from ssdnumba.ops.scan.kernels.decay import (
    LANE_TOKENS,
    RAW_WORDS,
    deferred_log,
    fetch_dt,
    fill_log_decays,
    head_params,
    prefetch_dt,
    store_decays,
    sum_logs,
)
from ssdnumba.ops.scan.kernels.heads import state_of
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    gate_at,
    inputs_at,
    is_saved,
    output_at,
    pipelines_of,
    post_work_tile,
    record_at,
    saved_slot,
    take_work_tile,
)
from ssdnumba.ops.scan.kernels.hopper.bundles import HeadTiles, bundle_at
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.schedule import (
    NO_SLOT,
    PADDING,
    WorkRange,
    WorkTile,
    work_tile_at,
)
from ssdnumba.ops.scan.kernels.snapshots import with_a_chunk

DT_AHEAD = 8  # chunks
LINE_FLOATS = 32  # in a line of L2


@device
def _rows_of_chunk(kernel: ChunkScan, args: ChunkScanArguments, work: WorkTile, chunk: int) -> Rows:
    token, count = work.tokens(chunk, kernel.reverse)
    return rows_of(args.sequences.packed(), work.batch, token, count)


@device
def load_inputs(
    kernel: ChunkScan,
    args: ChunkScanArguments,
    records: Tensor,
    schedule: Schedule,
    work_range: WorkRange,
    work_tiles: int,
) -> None:
    """Find each work tile, tell the other warps, and load its x, B and C, and any records for a prologue."""
    inputs = PipelineState(pipelines_of(kernel).inputs, counter())
    for index in range(work_tiles):
        work = work_tile_at(schedule, args.sequences, work_range, index)
        bundle = bundle_at(kernel, args, work.bundle)
        wait_for_earlier_kernels()  # no other warp touches memory before it has a work tile
        if work.sequence == PADDING:
            if kernel.makes_output:
                _write_zeros(kernel, args.y, args.heads, work, bundle.head_tiles)
            if kernel.ungates:
                _write_zeros(kernel, args.dz, args.heads, work, bundle.head_tiles)
            work = WorkTile(0, 0, 0, 0, 0, 0, 0, 0, NO_ROW, NO_SLOT, NO_ROW, NO_SLOT)
        elif kernel.takes_snapshots and args.snapshots.pool > 0:
            work = with_a_chunk(work)
        post_work_tile(kernel, index, work, bundle)
        if index > 0 and work.source_row != NO_ROW:
            _prefetch_initial_states(kernel, args, work.source_row, bundle.head_tiles)
        for chunk in range(work.first_chunk, work.end_chunk):
            _load_stage(kernel, args, records, work, bundle.head_tiles, chunk, inputs.position())
            inputs.advance()


@device
def _prefetch_initial_states(kernel: ChunkScan, args: ChunkScanArguments, row: int, head_tiles: HeadTiles) -> None:
    """Into L2, while the consumers end the work tile before. Blocks that are in step would else all wait for memory."""
    for line in range(cuda.laneid, opaque(kernel.head_tiles * TILE), WARP):
        state = state_of(args.states.initial, args.heads, row, head_tiles[0] if line < TILE else head_tiles[1])
        for column in range(0, state.columns if line % TILE < state.rows else 0, LINE_FLOATS):
            prefetch(state.at(line % TILE, opaque(column)))
    cuda.syncwarp()


@device
def _load_stage(
    kernel: ChunkScan,
    args: ChunkScanArguments,
    records: Tensor,
    work: WorkTile,
    head_tiles: HeadTiles,
    chunk: int,
    position: int,
) -> None:
    pipeline, order, rows = pipelines_of(kernel).inputs, kernel.input_order, _rows_of_chunk(kernel, args, work, chunk)
    needs_C = kernel.makes_output and chunk >= work.first_output_chunk
    stage, full = pipeline.acquire(position), pipelines_of(kernel).loads.full_barrier(position)
    inputs = inputs_at(kernel, stage, 0, 0)
    if elected():
        tiles = kernel.head_tiles + kernel.state_tiles * (2 if needs_C else 1)
        arrive_expecting(full, tiles * TILE_BYTES + kernel.record_bytes)
        if kernel.record_bytes:
            number = chunk_in_row(args.sequences, work.sequence, work.tokens(chunk, kernel.reverse)[0])
            record = records.at(work.batch, head_tiles[0].head, number, 0)
            load_bytes(record_at(kernel, stage), record, kernel.record_bytes, full)
        for i in range(kernel.head_tiles):
            at = corner(order, rows, head_tiles[i].head, head_tiles[i].channel)
            load_box(inputs.x.tile(i).address, args.maps.x, at, full)
        for i in range(kernel.state_tiles):
            at = corner(order, rows, head_tiles[0].group, i * TILE)
            load_box(inputs.B.tile(i).address, args.maps.B, at, full)
            if needs_C:
                load_box(inputs.C.tile(i).address, args.maps.C, at, full)


@device
def _write_zeros(kernel: ChunkScan, target: Tensor, heads: Heads, work: WorkTile, head_tiles: HeadTiles) -> None:
    """Zeros need no order, so this holds in reverse too. A tensor with padding is channel-fastest and aligned."""
    lanes = 8 * kernel.head_tiles  # that share a token, with 16 bytes each
    head_tile = head_tiles[1] if cuda.laneid & 8 else head_tiles[0]
    channel, token = (
        head_tile.channel + 8 * (cuda.laneid & 7),
        work.start + work.first_output_chunk * CHUNK + cuda.laneid // lanes,
    )
    stop = min(work.stop, work.start + work.end_chunk * CHUNK) if channel < heads.headdim else 0
    address = target.at(work.batch, token, head_tile.head, channel)
    for _ in range(token, stop, WARP // lanes):
        set_global_quad(address, (0, 0, 0, 0))
        address += WARP // lanes * target.strides[1]
    cuda.syncwarp()


@device
def sum_decays(kernel: ChunkScan, args: ChunkScanArguments, work_tiles: int, rank: int) -> None:
    """Turn dt into each stage's decays, half a warp for each head.

    Two such warps take turns, or with mixed heads take two heads each.
    """
    raw, arrived, dt = words(RAW_WORDS), words(RAW_WORDS), floats(LANE_TOKENS)
    sums, to_end = floats(LANE_TOKENS), floats(LANE_TOKENS)  # float64 would wait for the tensor cores' pipe
    pipeline, dt_params, stride = pipelines_of(kernel).inputs, args.dt_params, 1 if kernel.mixes_heads else 2
    ours = (cuda.laneid >> 4) + (2 * rank if kernel.mixes_heads else 0)
    position, chunks_before = 0 if kernel.mixes_heads else rank, 0
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        head = bundle.heads.head(ours)
        first = work.first_chunk + position - chunks_before
        token, count = work.tokens(first, kernel.reverse)
        fetch_dt(raw, dt_params, work.batch, head, token, count)
        constants = head_params(dt_params, work.batch, head)
        for chunk in range(first, work.end_chunk, stride):
            for i in range(len(raw)):
                arrived[i] = opaque(raw[i])
            token, next_count = work.tokens(chunk + stride, kernel.reverse)
            fetch_dt(raw, dt_params, work.batch, head, token, next_count)  # the arithmetic below hides its latency
            if kernel.prefetches_dt:
                token, later_count = work.tokens(chunk + DT_AHEAD, kernel.reverse)
                prefetch_dt(dt_params, work.batch, head, token, later_count)
            fill_log_decays(dt, sums, arrived, dt_params, constants, count)
            sum_logs(sums, to_end, kernel.is_float16)
            count = next_count
            deferred = deferred_log(sums) if kernel.carries_float16_gradient else 0.0
            inputs = inputs_at(kernel, pipeline.acquire(position), 0, ours)
            if ours < kernel.heads:
                store_decays(inputs.decays, dt, sums, to_end, deferred, kernel.reverse)
            pipeline.commit(position)
            position += stride
        chunks_before += work.end_chunk - work.first_chunk


@device
def store_outputs(kernel: ChunkScan, args: ChunkScanArguments, work_tiles: int) -> None:
    outputs, order = PipelineState(pipelines_of(kernel).outputs, counter()), kernel.output_order
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        one, other = bundle.head_tiles
        chunk = work.first_output_chunk
        while chunk < work.end_chunk:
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
                if kernel.ungates:
                    _store_head_tiles(kernel, args.maps.dz, outputs, first, second)
                _store_head_tiles(kernel, args.maps.y, outputs, first, second)
            chunk = opaque(chunk + 1)  # or ptxas makes four copies of the loop, which crowd the instruction cache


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
def load_gates(
    kernel: ChunkScan,
    args: ChunkScanArguments,
    work: WorkTile,
    head_tiles: HeadTiles,
    chunk: int,
    outputs: PipelineState,
    gates: PipelineState,
) -> None:
    """One chunk's z, and in the backward its dy, into the stages that its outputs will leave from."""
    rows = _rows_of_chunk(kernel, args, work, chunk)
    for _ in range(kernel.state_tiles if is_saved(kernel, args.intervals, work, chunk) else 0):
        outputs.advance()
    for which in unrolled(kernel.outputs):
        stage, full = outputs.acquire(), gates.pipeline.full_barrier(gates.position())
        if elected():
            arrive_expecting(full, TILE_BYTES * kernel.head_tiles)
            for i in range(kernel.head_tiles):
                at = corner(kernel.input_order, rows, head_tiles[i].head, head_tiles[i].channel)
                load_box(gate_at(kernel, stage, i).address, args.maps.dy if which else args.maps.z, at, full)
        outputs.advance()
        gates.advance()
