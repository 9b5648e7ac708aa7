"""What a consumer does with one chunk.

Everything is transposed, as (channel, token). That makes the state the left operand of its
products, which may come from registers, so it never visits shared memory.

A warp's reads of shared memory queue behind its own products. So each product starts after the
reads for the arithmetic that is to overlap it. Nothing may touch a product's registers before its
wait, not even to read them, so the rounded state is saved only then.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.memory import FloatPair, shared_float
from ssdnumba.dsl.ptx.registers import Floats, Words, floats, pin, words
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.fragments import (
    add_scaled_columns,
    add_scaled_rows,
    at_columns,
    fragment_column,
    fragment_row,
    load_columns,
    scale,
    scale_columns,
    store_matrix,
    weigh_columns,
)
from ssdnumba.dsl.tiles.products import finish, finish_earlier, start_product
from ssdnumba.dsl.tiles.sizes import TILE, TILE_COLUMNS, TILE_PAIRS, TILE_VALUES
from ssdnumba.dsl.tiles.swizzled import load_fragment
from ssdnumba.ops.scan.kernels.decay import deferred_decay
from ssdnumba.ops.scan.kernels.heads import head_tile_at, state_of
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    Consumer,
    Inputs,
    Scores,
    scores_at,
)
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.outputs import acquire_output, hand_out, save_state
from ssdnumba.ops.scan.kernels.hopper.triangles import add_triangle_product
from ssdnumba.ops.scan.kernels.snapshots import snapshot_row


class ChannelSkip(NamedTuple):
    """D at this thread's two channels. A D per head comes with the scores."""

    per_channel: bool
    weights: FloatPair


class Chunk(NamedTuple):
    """A chunk's stage, and the registers that its steps share."""

    inputs: Inputs
    state: Floats
    rounded: Words  # the state that enters the chunk
    is_saved: bool
    x: Words
    weighted_x: Words
    y: Floats
    decays: Floats  # 2**s
    diagonal: Floats


@device
def scan_chunk(
    state: Floats, rounded: Words, unit: float, kernel: ChunkScan, consumer: Consumer, skip: ChannelSkip, saves: bool
) -> None:
    """y = (S C^T) 2**s + D x + x scores, and S = S 2**s_last + (x weights) B."""
    x, weighted_x, y = words(TILE_PAIRS), words(TILE_PAIRS), floats(TILE_VALUES)
    decays, diagonal = floats(TILE_COLUMNS), floats(TILE_COLUMNS)
    chunk = Chunk(consumer.await_inputs(kernel), state, rounded, saves, x, weighted_x, y, decays, diagonal)
    _start_y_and_decay_state(chunk, kernel, consumer)
    scores = scores_at(kernel, consumer.scores.wait(), consumer.head)
    _await_y_and_start_update(chunk, kernel, consumer, scores)
    scale(decays, unit)
    scale_columns(y, decays)
    _add_own_tokens(chunk, kernel, skip)
    _add_other_tokens(chunk, kernel, scores)
    stage = acquire_output(kernel, consumer, 0)
    finish(y)
    pin(state)
    _apply_deferred_decay(state, kernel, chunk.inputs)
    consumer.inputs.release()
    consumer.scores.release()
    hand_out(y, kernel, consumer, stage)


@device
def _start_y_and_decay_state(chunk: Chunk, kernel: ChunkScan, consumer: Consumer) -> None:
    """Meanwhile x gets its weights."""
    weights = floats(TILE_COLUMNS)
    if kernel.wide:  # its rounded state leaves no registers for x until the product is done
        scale(chunk.state, _start_y(chunk))
        pin(chunk.state)
        finish(chunk.y)
        _save_if_wanted(chunk, kernel, consumer)
        _read_update(chunk.x, weights, chunk.inputs)
        weigh_columns(chunk.weighted_x, chunk.x, kernel.element, weights)
    else:
        _read_update(chunk.x, weights, chunk.inputs)
        decay = _start_y(chunk)
        weigh_columns(chunk.weighted_x, chunk.x, kernel.element, weights)
        scale(chunk.state, decay)
    pin(chunk.weighted_x)  # before the wait for the scores, which queues behind the product too
    pin(chunk.state)


@device
def _start_y(chunk: Chunk) -> float:
    """S C^T. Returns the chunk's decay, which is read first."""
    decay = shared_float(chunk.inputs.chunk_decay)
    start_product(chunk.y, chunk.rounded, chunk.inputs.C.transposed(), accumulate=False)
    return decay


@device
def _await_y_and_start_update(chunk: Chunk, kernel: ChunkScan, consumer: Consumer, scores: Scores) -> None:
    if kernel.has_spare_registers:
        _read_factors(chunk, scores)
        _start_update(chunk)
        finish_earlier(chunk.y)
        _save_if_wanted(chunk, kernel, consumer)
        return
    finish(chunk.y)  # x and the factors take the registers of the rounded state
    if not kernel.wide:
        _save_if_wanted(chunk, kernel, consumer)
    load_fragment(chunk.x, chunk.inputs.x.transposed())
    _read_factors(chunk, scores)
    if not kernel.updates_last:
        _start_update(chunk)


@device
def _read_factors(chunk: Chunk, scores: Scores) -> None:
    load_columns(chunk.decays, chunk.inputs.decays.out_of_state)
    load_columns(chunk.diagonal, scores.diagonal)


@device
def _start_update(chunk: Chunk) -> None:
    start_product(chunk.state, chunk.weighted_x, chunk.inputs.B, accumulate=True)


@device
def _save_if_wanted(chunk: Chunk, kernel: ChunkScan, consumer: Consumer) -> None:
    if chunk.is_saved:
        save_state(chunk.rounded, kernel, consumer)


@device
def _add_own_tokens(chunk: Chunk, kernel: ChunkScan, skip: ChannelSkip) -> None:
    add_scaled_columns(chunk.y, kernel.element, chunk.x, chunk.diagonal)
    if skip.per_channel:
        load_fragment(chunk.x, chunk.inputs.x.transposed())  # with this ptxas branches, and the usual case pays nothing
        add_scaled_rows(chunk.y, kernel.element, chunk.x, skip.weights)


@device
def _add_other_tokens(chunk: Chunk, kernel: ChunkScan, scores: Scores) -> None:
    if not kernel.mixes_heads:
        start_product(chunk.y, chunk.x, scores.others, accumulate=True)
        return
    add_triangle_product(chunk.y, chunk.x, scores.others, is_lower=kernel.reverse)  # each warp has its own scores
    if kernel.updates_last:
        pin(chunk.y)
        _start_update(chunk)


@device
def advance_state(state: Floats, kernel: ChunkScan, consumer: Consumer) -> float:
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
def _apply_deferred_decay(state: Floats, kernel: ChunkScan, inputs: Inputs) -> float:
    decay = deferred_decay(inputs.decays) if kernel.carries_float16_gradient else 1.0
    if decay != 1.0:  # without a branch ptxas scales into new registers, and a wide state spills
        scale(state, decay)
        pin(state)
    return decay


@device
def _read_update(x: Words, weights: Floats, inputs: Inputs) -> None:
    load_fragment(x, inputs.x.transposed())
    load_columns(weights, inputs.decays.into_state)


@device
def take_snapshot(
    state: Floats, kernel: ChunkScan, args: ChunkScanArguments, consumer: Consumer, bundle: int, index: int, tokens: int
) -> None:
    """As `advance_state` over the chunk's first tokens, but into a copy, one tile at a time."""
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
def channel_skip(kernel: ChunkScan, args: ChunkScanArguments, bundle: int, head_tile: int) -> ChannelSkip:
    if args.D.strides[1] == 0:
        return ChannelSkip(per_channel=False, weights=(0.0, 0.0))
    where, channels = head_tile_at(args.heads, bundle * kernel.head_tiles + head_tile), args.heads.headdim
    channel = where.channel + fragment_row()
    upper = load_or_zero(args.D, where.head, channel, channel < channels)
    lower = load_or_zero(args.D, where.head, channel + 8, channel + 8 < channels)
    return ChannelSkip(per_channel=True, weights=(upper, lower))
