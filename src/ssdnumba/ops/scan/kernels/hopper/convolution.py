"""The mixer's prologue: the convolution of x and its SiLU, in shared memory. The bits are those of `conv1d`.

A warp takes 16 of a chunk's tokens, and a lane two channels.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import load_matrices, set_global_word_if, store_matrices
from ssdnumba.dsl.ptx.registers import Floats, Words, counter, floats, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.dsl.tiles.elements import load_at, load_element, load_or_zero, unpack
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import Tile, swizzled
from ssdnumba.ops.scan.kernels.heads import HeadTile
from ssdnumba.ops.scan.kernels.hopper.buffers import inputs_at, pipelines_of, take_work_tile
from ssdnumba.ops.scan.kernels.hopper.config import (
    PROLOGUE_BARRIER,
    Convolution,
    ConvolvingChunkScan,
    ConvolvingChunkScanArguments,
)
from ssdnumba.ops.scan.kernels.schedule import WorkTile

WIDTH = ConvolvingChunkScan.width
WARP_TOKENS = Count(CHUNK // 4)
WEIGHTS = Count(2 * (WIDTH + 1))  # each tap's, then the bias
WINDOW = Count(2 * (WIDTH - 1))


class Channels(NamedTuple):
    """A lane's two."""

    head: int
    in_head: int
    number: int  # among those of all heads
    exist: bool


@device
def convolve_stages(kernel: ConvolvingChunkScan, args: ConvolvingChunkScanArguments, work_tiles: int) -> None:
    pipelines = pipelines_of(kernel)
    loads = PipelineState(pipelines.loads, counter())
    weights = floats(WEIGHTS)
    before = floats(WINDOW)  # the tokens before the chunk
    pairs = words(WARP_TOKENS)
    first = cuda.threadIdx.x % WARPGROUP // WARP * WARP_TOKENS.count
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        channels = _channels_of(bundle.head_tiles[0], args.scan.headdim)
        _load_weights(weights, args.convolution, channels)
        _load_window(before, kernel, args.convolution, work, channels)
        for chunk in range(work.first_chunk, work.end_chunk):
            token, count = work.tokens(chunk, reverse=False)
            x = inputs_at(kernel, loads.wait(), 0, 0).x
            _convolve_tokens(pairs, kernel, x, first, count, weights, before)
            fence_for_async_readers()
            pipelines.inputs.commit(loads.position())
            loads.advance()
            if kernel.saves_states and args.convolution.convolved.present() and chunk >= work.first_output_chunk:
                _store_tokens(args.convolution, work.batch, token + first, count - first, channels, pairs)


@device
def _channels_of(head_tile: HeadTile, headdim: int) -> Channels:
    in_head = head_tile.channel + 2 * cuda.laneid
    return Channels(head_tile.head, in_head, head_tile.head * headdim + in_head, in_head < headdim)


@device
def _load_weights(weights: Floats, convolution: Convolution, channels: Channels) -> None:
    for e in unrolled(2):
        for tap in unrolled(WIDTH):
            weights[2 * tap + e] = load_or_zero(convolution.weight, channels.number + e, tap, channels.exist)
        weights[2 * WIDTH + e] = load_or_zero(convolution.bias, channels.number + e, 0, channels.exist)


@device
def _load_window(
    window: Floats, kernel: ConvolvingChunkScan, convolution: Convolution, work: WorkTile, channels: Channels
) -> None:
    """From x at a cut, and else from any initial state."""
    if work.first_chunk > 0:
        oldest = work.start + work.first_chunk * CHUNK - (WIDTH - 1)
        for i in unrolled(len(window)):
            address = convolution.x.at(work.batch, oldest + i // 2, channels.head, channels.in_head + i % 2)
            window[i] = load_element(address, kernel.element.code, channels.exist)
        return
    starts_row = convolution.row_tokens == 0 or work.start == work.sequence * convolution.row_tokens
    row = NO_ROW
    if starts_row and work.end_chunk > 0:  # padding comes as a work tile of no chunks, and has no index
        row = pool_row(convolution.initial_rows, work.sequence, convolution.initial_pool)
    for i in unrolled(len(window)):
        window[i] = load_at(convolution.initial, row, channels.number + i % 2, i // 2, channels.exist & (row != NO_ROW))


@device
def _four_tokens_at(x: Tile, token: int) -> int:
    """With a token's line as each 8 x 8 matrix, a lane gets its two channels of four tokens."""
    return x.address + swizzled(token + (cuda.laneid >> 3), cuda.laneid & 7)


@device
def _convolve_tokens(
    pairs: Words, kernel: ConvolvingChunkScan, x: Tile, first: int, count: int, weights: Floats, before: Floats
) -> None:
    """In place. The first warp reads the chunk's last tokens as its neighbour's, and keeps them for the next chunk."""
    window = floats(WINDOW)
    neighbours = load_matrices(x.order, _four_tokens_at(x, (first - 4) & (CHUNK - 1)))
    for quad in unrolled(len(pairs) // 4):
        set_quad(pairs, quad, load_matrices(x.order, _four_tokens_at(x, first + 4 * quad)))
    for i in unrolled(len(window)):
        value = unpack(kernel.element, neighbours[1 + i // 2])[i % 2]
        window[i] = cuda.selp(first == 0, before[i], value)
        before[i] = value
    sync_named_barrier(PROLOGUE_BARRIER, WARPGROUP)
    for token in unrolled(len(pairs)):
        low, high = unpack(kernel.element, pairs[token])
        pairs[token] = pack(kernel.element, _slide(window, weights, 0, low), _slide(window, weights, 1, high))
    if count < CHUNK:  # what lies past the sequence's end may have overflowed, and 0 times that is NaN
        for token in unrolled(len(pairs)):
            pairs[token] = pairs[token] if first + token < count else 0
    for quad in unrolled(len(pairs) // 4):
        store_matrices(x.order, _four_tokens_at(x, first + 4 * quad), quad_of(pairs, quad))


@device
def _slide(window: Floats, weights: Floats, e: int, newest: float) -> float:
    """Returns that token's result."""
    total = weights[2 * WIDTH + e]
    for tap in unrolled(WIDTH - 1):
        total = cuda.fma(weights[2 * tap + e], window[2 * tap + e], total)
        window[2 * tap + e] = window[2 * tap + 2 + e] if tap < WIDTH - 2 else newest
    return silu(cuda.fma(weights[2 * (WIDTH - 1) + e], newest, total))


@device
def _store_tokens(
    convolution: Convolution, batch: int, token: int, count: int, channels: Channels, pairs: Words
) -> None:
    address = convolution.convolved.at(batch, token, channels.head, channels.in_head)
    wanted = count if channels.exist else 0
    for i in unrolled(len(pairs)):
        set_global_word_if(i < wanted, address, pairs[i])
        address += convolution.convolved.strides[1]
