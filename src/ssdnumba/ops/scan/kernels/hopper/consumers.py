"""The chunk scan's consumers. Each is a warpgroup, and keeps one head tile's float32 state in registers.

Everything is transposed, as (channel, token). That makes the state the left operand of its
products, which may come from registers, so it never visits shared memory.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import FloatPair, shared_float
from ssdnumba.dsl.ptx.registers import Floats, Words, counter, floats, pin, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.dsl.tiles.elements import load_or_zero, unpack
from ssdnumba.dsl.tiles.fragments import (
    add_scaled_columns,
    add_scaled_rows,
    fragment_row,
    load_columns,
    round_into,
    scale,
    scale_columns,
    weigh_columns,
)
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.products import finish, finish_earlier, start_product
from ssdnumba.dsl.tiles.sizes import TILE_COLUMNS, TILE_PAIRS, TILE_VALUES, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import load_fragment, store_fragment
from ssdnumba.ops.scan.kernels.decay import deferred_decay
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    Inputs,
    gate_at,
    inputs_at,
    is_saved,
    output_at,
    pipelines_of,
    saved_slot,
    scores_at,
    take_work_tile,
)
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.handover import pass_on_state, receive_state
from ssdnumba.ops.scan.kernels.intervals import store_unit
from ssdnumba.ops.scan.kernels.units import round_in_unit, unit_of


class Consumer(NamedTuple):
    head_tile: int  # of the block's
    inputs: PipelineState
    scores: PipelineState
    outputs: PipelineState


class ChannelSkip(NamedTuple):
    """D at this thread's two channels. A D per head comes with the scores."""

    per_channel: bool
    weights: FloatPair


@device
def scan_head_tile(kernel: ChunkScan, args: ChunkScanArguments, head_tile: int, work_tiles: int) -> None:
    state, rounded, pipelines = floats(kernel.state_values), words(kernel.state_pairs), pipelines_of(kernel)
    inputs, scores = PipelineState(pipelines.inputs, counter()), PipelineState(pipelines.scores, counter())
    consumer = Consumer(head_tile, inputs, scores, PipelineState(pipelines.outputs, counter()))
    for index in range(work_tiles):
        work = take_work_tile(kernel, index)
        skip = _channel_skip(kernel, args, work.bundle, head_tile)
        receive_state(state, kernel, args, work, head_tile)
        decay = 1.0
        for _ in range(work.first_chunk, work.first_output_chunk):
            decay *= _advance_state(state, kernel, consumer)
        for chunk in range(work.first_output_chunk, work.end_chunk):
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
        pass_on_state(state, kernel, args, work, head_tile, decay)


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

    inputs = inputs_at(kernel, consumer.inputs.wait(), consumer.head_tile)
    if not kernel.wide:
        decay = _read_update(x, weights, inputs)
    start_product(y, rounded, inputs.C.transposed(), accumulate=False)
    if kernel.wide:  # its rounded state leaves no registers for x until the product is done
        finish(y)
        if saves:
            _save_state(rounded, kernel, consumer)
        decay = _read_update(x, weights, inputs)
    weigh_columns(weighted_x, x, kernel.element, weights)
    scale(state, decay)
    pin(weighted_x)  # before the wait, which queues behind the product too
    pin(state)

    scores = scores_at(kernel, consumer.scores.wait(), consumer.head_tile)
    if not kernel.has_spare_registers:  # x and the factors take those of the rounded state
        finish(y)
        if saves and not kernel.wide:
            _save_state(rounded, kernel, consumer)
        load_fragment(x, inputs.x.transposed())
    load_columns(decays, inputs.decays.out_of_state)
    load_columns(diagonal, scores.diagonal)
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

    start_product(y, x, scores.others, accumulate=True)
    stage = _acquire_output(kernel, consumer.outputs)
    finish(y)
    pin(state)
    _apply_deferred_decay(state, kernel, inputs)
    consumer.inputs.release()
    consumer.scores.release()
    _write_output(y, kernel, stage, consumer.head_tile)
    consumer.outputs.commit()


@device
def _advance_state(state: Floats, kernel: ChunkScan, consumer: Consumer) -> float:
    """A chunk with no output. Returns its decay."""
    x, weighted_x, weights = words(TILE_PAIRS), words(TILE_PAIRS), floats(TILE_COLUMNS)
    inputs = inputs_at(kernel, consumer.inputs.wait(), consumer.head_tile)
    decay = _read_update(x, weights, inputs)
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
    unit = unit_of(state, barrier=1 + head_tile)
    round_in_unit(rounded, state, unit)
    return unit


@device
def _acquire_output(kernel: ChunkScan, outputs: PipelineState) -> int:
    """A stage for y. With a gate it holds z."""
    return pipelines_of(kernel).gates.wait(outputs.position()) if kernel.gated else outputs.acquire()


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
def _read_update(x: Words, weights: Floats, inputs: Inputs) -> float:
    load_fragment(x, inputs.x.transposed())
    load_columns(weights, inputs.decays.into_state)
    return shared_float(inputs.chunk_decay)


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
def _channel_skip(kernel: ChunkScan, args: ChunkScanArguments, bundle: int, head_tile: int) -> ChannelSkip:
    where, per_channel = head_tile_at(args.heads, bundle * kernel.head_tiles + head_tile), args.D.strides[1] != 0
    channel, channels = where.channel + fragment_row(), args.heads.headdim if per_channel else 0
    upper = load_or_zero(args.D, where.head, channel, channel < channels)
    return ChannelSkip(per_channel, (upper, load_or_zero(args.D, where.head, channel + 8, channel + 8 < channels)))
