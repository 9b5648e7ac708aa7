"""The chunk scan's consumers. Each is a warpgroup, and keeps one head tile's float32 state in registers.

Everything is transposed, as (channel, token). That makes the state the left operand of its
products, which may come from registers, so it never visits shared memory.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque, pack
from ssdnumba.dsl.ptx.memory import FloatPair, shared_float, shared_word
from ssdnumba.dsl.ptx.registers import Floats, Words, counter, floats, pin, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier, uniform
from ssdnumba.dsl.tiles.activations import silu, through_gate
from ssdnumba.dsl.tiles.elements import load_or_zero, unpack
from ssdnumba.dsl.tiles.fragments import (
    add_scaled_columns,
    add_scaled_rows,
    at_columns,
    clear,
    fragment_column,
    fragment_row,
    load_columns,
    load_matrix,
    round_into,
    scale,
    scale_columns,
    store_matrix,
    weigh_columns,
)
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.products import finish, finish_earlier, start_product
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_COLUMNS, TILE_PAIRS, TILE_VALUES, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import load_fragment, store_fragment
from ssdnumba.ops.scan.kernels.decay import deferred_decay
from ssdnumba.ops.scan.kernels.handover import Handover
from ssdnumba.ops.scan.kernels.heads import head_tile_at, state_of
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    Inputs,
    gate_at,
    handover_at,
    inputs_at,
    is_saved,
    output_at,
    pipelines_of,
    saved_slot,
    scores_at,
    take_work_tile,
)
from ssdnumba.ops.scan.kernels.hopper.bundles import BundleHeads
from ssdnumba.ops.scan.kernels.hopper.config import WARP_CHANNELS, ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.triangles import add_triangle_product
from ssdnumba.ops.scan.kernels.intervals import store_unit
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT
from ssdnumba.ops.scan.kernels.snapshots import first_snapshot, snapshot_end, snapshot_row
from ssdnumba.ops.scan.kernels.units import round_in_unit, unit_of


class Consumer(NamedTuple):
    head_tile: int  # of the block's
    head: int  # of the block's, that this warp's channels belong to
    inputs: PipelineState
    scores: PipelineState
    outputs: PipelineState
    gates: PipelineState

    @device
    def await_inputs(self, kernel: ChunkScan) -> Inputs:
        return inputs_at(kernel, self.inputs.wait(), self.head_tile, self.head)


class ChannelSkip(NamedTuple):
    """D at this thread's two channels. A D per head comes with the scores."""

    per_channel: bool
    weights: FloatPair


@device
def scan_head_tile(kernel: ChunkScan, args: ChunkScanArguments, head_tile: int, work_tiles: int) -> None:
    state, rounded, pipelines = floats(kernel.state_values), words(kernel.state_pairs), pipelines_of(kernel)
    inputs, scores = PipelineState(pipelines.inputs, counter()), PipelineState(pipelines.scores, counter())
    outputs, gates = PipelineState(pipelines.outputs, counter()), PipelineState(pipelines.gates, counter())
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        head = _head_of_warp(kernel, args, bundle.heads, head_tile)
        consumer = Consumer(head_tile, head, inputs, scores, outputs, gates)
        skip = _channel_skip(kernel, args, work.bundle, head_tile)
        if work.source_row != NO_ROW or work.source_slot != NO_SLOT:
            load_matrix(state, _handover(kernel, args, head_tile).await_source(work))
        else:
            clear(state)
        decay = 1.0
        for _ in range(work.first_chunk, work.first_output_chunk):
            decay *= _advance_state(state, kernel, consumer)
        snapshot = first_snapshot(args.snapshots, work) if kernel.takes_snapshots else 0
        end = uniform(snapshot_end(args.snapshots, work, snapshot)) if kernel.takes_snapshots else 0
        for chunk in range(work.first_output_chunk, work.end_chunk):
            while kernel.takes_snapshots and end <= min(work.start + (chunk + 1) * CHUNK, work.stop):
                _take_snapshot(state, kernel, args, consumer, work.bundle, snapshot, end - work.start - chunk * CHUNK)
                snapshot += 1
                end = uniform(snapshot_end(args.snapshots, work, snapshot))
            saves = is_saved(kernel, args.intervals, work, chunk)
            if kernel.makes_output:
                unit = _round_state(rounded, kernel, state, head_tile)
                if saves and kernel.carries_float16_gradient:
                    slot = saved_slot(kernel, args.intervals, work, chunk)
                    store_unit(args.intervals, slot, work.bundle * kernel.head_tiles + head_tile, 0, unit)
                _scan_chunk(state, rounded, unit, kernel, consumer, skip, saves)
            else:
                if saves:
                    round_into(rounded, kernel.element, state)
                    _save_state(rounded, kernel, consumer)
                _advance_state(state, kernel, consumer)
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
def _scan_chunk(
    state: Floats, rounded: Words, unit: float, kernel: ChunkScan, consumer: Consumer, skip: ChannelSkip, saves: bool
) -> None:
    """y = (S C^T) 2**s + x scores + D x, and S = S 2**s_last + (x weights) B.

    A warp's reads of shared memory queue behind its own products. So each product starts after the
    reads for the arithmetic that is to overlap it. Nothing may touch a product's registers before its
    wait, not even to read them, so the rounded state is saved only then.
    """
    y, x, weighted_x = floats(TILE_VALUES), words(TILE_PAIRS), words(TILE_PAIRS)
    weights, decays, diagonal = floats(TILE_COLUMNS), floats(TILE_COLUMNS), floats(TILE_COLUMNS)

    inputs = consumer.await_inputs(kernel)
    if not kernel.wide:
        _read_update(x, weights, inputs)
    decay = shared_float(inputs.chunk_decay)
    start_product(y, rounded, inputs.C.transposed(), accumulate=False)
    if kernel.wide:  # its rounded state leaves no registers for x until the product is done
        scale(state, decay)
        pin(state)
        finish(y)
        if saves:
            _save_state(rounded, kernel, consumer)
        _read_update(x, weights, inputs)
    weigh_columns(weighted_x, x, kernel.element, weights)
    if not kernel.wide:
        scale(state, decay)
    pin(weighted_x)  # before the wait, which queues behind the product too
    pin(state)

    scores = scores_at(kernel, consumer.scores.wait(), consumer.head)
    if not kernel.has_spare_registers:  # x and the factors take those of the rounded state
        finish(y)
        if saves and not kernel.wide:
            _save_state(rounded, kernel, consumer)
        load_fragment(x, inputs.x.transposed())
    load_columns(decays, inputs.decays.out_of_state)
    load_columns(diagonal, scores.diagonal)
    if not kernel.updates_last:
        start_product(state, weighted_x, inputs.B, accumulate=True)
    if kernel.has_spare_registers:
        finish_earlier(y)
        if saves:
            _save_state(rounded, kernel, consumer)
    scale(decays, unit)
    scale_columns(y, decays)
    add_scaled_columns(y, kernel.element, x, diagonal)
    if skip.per_channel:
        load_fragment(x, inputs.x.transposed())  # with this ptxas branches, and the usual case pays nothing
        add_scaled_rows(y, kernel.element, x, skip.weights)

    if kernel.mixes_heads:  # wgmma would give all four warps the same scores
        add_triangle_product(y, x, scores.others, is_lower=kernel.reverse)
        if kernel.updates_last:
            pin(y)
            start_product(state, weighted_x, inputs.B, accumulate=True)
    else:
        start_product(y, x, scores.others, accumulate=True)
    stage = _acquire_output(kernel, consumer, 0)
    finish(y)
    pin(state)
    _apply_deferred_decay(state, kernel, inputs)
    consumer.inputs.release()
    consumer.scores.release()
    if kernel.ungates:
        _ungate(y, kernel, stage, _acquire_output(kernel, consumer, 1), consumer.head_tile)
        consumer.outputs.commit()
    else:
        _write_output(y, kernel, stage, consumer.head_tile)
    consumer.outputs.commit()


@device
def _advance_state(state: Floats, kernel: ChunkScan, consumer: Consumer) -> float:
    """A chunk with no output. Returns its decay."""
    x, weighted_x, weights = words(TILE_PAIRS), words(TILE_PAIRS), floats(TILE_COLUMNS)
    inputs = consumer.await_inputs(kernel)
    _read_update(x, weights, inputs)
    decay = shared_float(inputs.chunk_decay)
    weigh_columns(weighted_x, x, kernel.element, weights)
    scale(state, decay)
    start_product(state, weighted_x, inputs.B, accumulate=True)
    finish(state)
    decay *= _apply_deferred_decay(state, kernel, inputs)
    consumer.inputs.release()
    return decay


@device
def _round_state(rounded: Words, kernel: ChunkScan, state: Floats, head_tile: int) -> float:
    """Returns its unit."""
    if not kernel.carries_float16_gradient:
        round_into(rounded, kernel.element, state)
        return 1.0
    unit = unit_of(state, barrier=1 + head_tile, warpgroups=1)
    round_in_unit(rounded, state, unit)
    return unit


@device
def _acquire_output(kernel: ChunkScan, consumer: Consumer, which: int) -> int:
    """A stage for one of the chunk's outputs. With a gate the first holds z, and the second dy."""
    if not kernel.gated:
        return consumer.outputs.acquire()
    consumer.gates.wait()
    consumer.gates.advance()
    return consumer.outputs.pipeline.stage(consumer.outputs.position() + which)


@device
def _apply_deferred_decay(state: Floats, kernel: ChunkScan, inputs: Inputs) -> float:
    decay = deferred_decay(inputs.decays) if kernel.carries_float16_gradient else 1.0
    if decay != 1.0:  # without a branch ptxas scales into new registers, and a wide state spills
        scale(state, decay)
        pin(state)
    return decay


@device
def _save_state(rounded: Words, kernel: ChunkScan, consumer: Consumer) -> None:
    """One tile at a time, through the output's buffers."""
    pairs = words(TILE_PAIRS)
    for part in unrolled(kernel.state_tiles):
        for i in range(len(pairs)):
            pairs[i] = rounded[part * len(pairs) + i]
        store_fragment(output_at(kernel, consumer.outputs.acquire(), consumer.head_tile), pairs)
        consumer.outputs.commit()


@device
def _read_update(x: Words, weights: Floats, inputs: Inputs) -> None:
    load_fragment(x, inputs.x.transposed())
    load_columns(weights, inputs.decays.into_state)


@device
def _write_output(y: Floats, kernel: ChunkScan, stage: int, head_tile: int) -> None:
    pairs = words(TILE_PAIRS)
    if kernel.gated:
        load_fragment(pairs, gate_at(kernel, stage, head_tile).transposed())
        for i in range(len(pairs)):
            low, high = unpack(kernel.element, pairs[i])
            y[2 * i] *= silu(low)
            y[2 * i + 1] *= silu(high)
        if kernel.time_fastest != kernel.time_fastest_output:
            sync_named_barrier(1 + head_tile, WARPGROUP)  # this warp's y lands on the other warps' z
    round_into(pairs, kernel.element, y)
    store_fragment(output_at(kernel, stage, head_tile).transposed(), pairs)


@device
def _ungate(y: Floats, kernel: ChunkScan, z_stage: int, dy_stage: int, head_tile: int) -> None:
    """Turns z into dz, and dy into g, the gradient of y before the gate."""
    z, dy = words(TILE_PAIRS), words(TILE_PAIRS)
    z_tile, dy_tile = (
        output_at(kernel, z_stage, head_tile).transposed(),
        output_at(kernel, dy_stage, head_tile).transposed(),
    )
    load_fragment(z, z_tile)
    load_fragment(dy, dy_tile)
    for i in unrolled(len(z)):
        gates, given = unpack(kernel.element, z[i]), unpack(kernel.element, dy[i])
        low, high = through_gate(given[0], gates[0], y[2 * i]), through_gate(given[1], gates[1], y[2 * i + 1])
        dy[i], z[i] = pack(kernel.element, low[0], high[0]), pack(kernel.element, low[1], high[1])
    store_fragment(z_tile, z)
    store_fragment(dy_tile, dy)


@device
def _take_snapshot(
    state: Floats, kernel: ChunkScan, args: ChunkScanArguments, consumer: Consumer, bundle: int, index: int, tokens: int
) -> None:
    """As `_advance_state` over the chunk's first tokens, but into a copy, one tile at a time."""
    head_tile, inputs = (
        head_tile_at(args.heads, bundle * kernel.head_tiles + consumer.head_tile),
        consumer.await_inputs(kernel),
    )
    target = state_of(args.snapshots.states, args.heads, snapshot_row(args.snapshots, index), head_tile)
    x, weights, copy = words(TILE_PAIRS), floats(TILE_COLUMNS), floats(TILE_VALUES)
    last = shared_float(inputs.decays.log_decay + 4 * (tokens - 1)) if tokens > 0 else 0.0
    for j in unrolled(TILE // 8):
        sums, dt = at_columns(inputs.decays.log_decay, j), at_columns(inputs.decays.dt, j)
        for e in range(2):
            weights[2 * j + e] = cuda.selp(fragment_column() + 8 * j + e < tokens, dt[e] * exp2(last - sums[e]), 0.0)
    load_fragment(x, inputs.x.transposed())
    weigh_columns(x, x, kernel.element, weights)
    for part in range(opaque(kernel.state_tiles)):
        start_product(copy, x, inputs.B.tile(part), accumulate=False)
        finish(copy)
        for constant_part in unrolled(kernel.state_tiles):
            if constant_part == part:
                for i in range(len(copy)):
                    copy[i] = cuda.fma(state[constant_part * len(copy) + i], exp2(last), copy[i])
                pin(copy)
        store_matrix(target.from_column(part * TILE), copy)


@device
def _channel_skip(kernel: ChunkScan, args: ChunkScanArguments, bundle: int, head_tile: int) -> ChannelSkip:
    if args.D.strides[1] == 0:
        return ChannelSkip(per_channel=False, weights=(0.0, 0.0))
    where, channels = head_tile_at(args.heads, bundle * kernel.head_tiles + head_tile), args.heads.headdim
    channel = where.channel + fragment_row()
    upper = load_or_zero(args.D, where.head, channel, channel < channels)
    lower = load_or_zero(args.D, where.head, channel + 8, channel + 8 < channels)
    return ChannelSkip(per_channel=True, weights=(upper, lower))
