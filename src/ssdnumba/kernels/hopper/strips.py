"""The sweep's last warpgroups. Each keeps one strip's float32 state in registers.

Everything is transposed, as (channel, token). That makes the state the left operand of its
products, which may come from registers, so it never visits shared memory.
"""

from typing import NamedTuple

from ssdnumba.kernels.arguments import RELAY, SUMMARISE
from ssdnumba.kernels.hopper.buffers import Stage, gate_at, output_at, rings_of, scores_at, stage_at, take_piece
from ssdnumba.kernels.hopper.config import MAX_PAIRED_DSTATE, Sweep, SweepArguments
from ssdnumba.kernels.schedule import NO_SLOT
from ssdnumba.kernels.sequences import state_of, strip_at
from ssdnumba.ptx.barriers import count_release, fence_for_async_readers, load_acquire
from ssdnumba.ptx.memory import FloatPair, set_global_float, shared_float
from ssdnumba.ptx.registers import Floats, floats, pin, words
from ssdnumba.ptx.threads import elected, sync_threads, sync_warp
from ssdnumba.runtime.language import device
from ssdnumba.tiles.activations import silu
from ssdnumba.tiles.elements import load_or_zero, unpack
from ssdnumba.tiles.fragments import (
    add_scaled_columns,
    add_scaled_rows,
    clear,
    fragment_row,
    load_matrix,
    round_into,
    scale,
    scale_columns,
    store_matrix,
    weigh_columns,
)
from ssdnumba.tiles.products import ALL, ALL_BUT_ONE, finish, start_product
from ssdnumba.tiles.sizes import TILE, TILE_PAIRS, TILE_VALUES, WARPGROUP
from ssdnumba.tiles.swizzled import load_fragment, store_fragment
from ssdnumba.tiles.tensor import Matrix, Tensor


class ChannelSkip(NamedTuple):
    """D at this thread's two channels. A D per head comes with the scores."""

    per_channel: bool
    weights: FloatPair


@device
def scan_strip(kernel: Sweep, args: SweepArguments, strip: int, pieces: int) -> None:
    state = floats(kernel.state_values)
    inputs = rings_of(kernel).inputs
    turn, output_turn = 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skip = _channel_skip(kernel, args, piece.lane, strip)
        _receive_state(state, kernel, args, piece.lane, strip, piece.source_row, piece.source_slot)
        decay = 1.0
        for _ in range(piece.first_tile, piece.first_output_tile):
            decay *= _start_update(state, kernel, stage_at(kernel, inputs.wait_until_full(turn), strip))
            finish(state, ALL)
            inputs.release(turn)
            turn += 1
        if args.schedule.handover == SUMMARISE and piece.sink_slot != NO_SLOT and elected():
            set_global_float(args.carry.decays + 4 * (piece.sink_slot * kernel.strips + strip), decay)
        for _ in range(piece.first_output_tile, piece.end_tile):
            _scan_tile(state, kernel, strip, skip, turn, output_turn)
            turn += 1
            output_turn += 1
        _pass_on_state(state, kernel, args, piece.lane, strip, piece.sink_row, piece.sink_slot)


@device
def _scan_tile(state: Floats, kernel: Sweep, strip: int, skip: ChannelSkip, turn: int, output_turn: int) -> None:
    """y = (S C^T) 2**s + D x + x scores^T, and S moves on past the tile."""
    y, x, rounded_state = floats(TILE_VALUES), words(TILE_PAIRS), words(kernel.state_pairs)
    rings = rings_of(kernel)

    round_into(rounded_state, kernel.element, state)
    stage = stage_at(kernel, rings.inputs.wait_until_full(turn), strip)
    start_product(y, rounded_state, stage.C.transposed(), False)
    if kernel.dstate > MAX_PAIRED_DSTATE:
        finish(y, ALL)  # frees the rounded state's registers for x
    _start_update(state, kernel, stage)

    finish(y, ALL_BUT_ONE)
    load_fragment(x, stage.x.transposed())  # again, or ptxas keeps x unpacked and spills it
    scale_columns(y, stage.decays.out_of_state)
    scores = scores_at(kernel, rings.scores.wait_until_full(output_turn), strip)
    add_scaled_columns(y, kernel.element, x, scores.diagonal)
    if skip.per_channel:
        load_fragment(x, stage.x.transposed())  # with this ptxas branches, and the usual case pays nothing
        add_scaled_rows(y, kernel.element, x, skip.weights)
    start_product(y, x, scores.others.transposed(), True)

    finish(y, ALL)
    pin(state)
    rings.inputs.release(turn)
    rings.scores.release(output_turn)
    _emit(y, kernel, strip, output_turn)


@device
def _start_update(state: Floats, kernel: Sweep, stage: Stage) -> float:
    """S = S 2**s_last + (x weights) B. Returns that decay."""
    x, decay = words(TILE_PAIRS), shared_float(stage.decays.out_of_state + 4 * (TILE - 1))
    load_fragment(x, stage.x.transposed())
    scale(state, decay)
    weigh_columns(x, kernel.element, stage.decays.into_state)
    start_product(state, x, stage.B, True)
    return decay


@device
def _emit(y: Floats, kernel: Sweep, strip: int, turn: int) -> None:
    """Gate y, round it, and hand it to the storer."""
    pairs, rings = words(TILE_PAIRS), rings_of(kernel)
    if kernel.gated:
        slot = rings.gates.wait_until_full(turn)
        load_fragment(pairs, gate_at(kernel, slot, strip).transposed())
        for i in range(len(pairs)):
            low, high = unpack(kernel.element, pairs[i])
            y[2 * i] *= silu(low)
            y[2 * i + 1] *= silu(high)
        if kernel.time_fastest != kernel.time_fastest_output:
            sync_threads(1 + strip, WARPGROUP)  # this warp's y lands on the other warps' z
    else:
        slot = rings.outputs.wait_until_empty(turn)
    round_into(pairs, kernel.element, y)
    store_fragment(output_at(kernel, slot, strip).transposed(), pairs)
    fence_for_async_readers()
    rings.outputs.publish(turn)


@device
def _channel_skip(kernel: Sweep, args: SweepArguments, lane: int, strip: int) -> ChannelSkip:
    where, per_channel = strip_at(args.heads, lane * kernel.strips + strip), args.D.strides[1] != 0
    channel, channels = where.channel + fragment_row(), args.heads.headdim if per_channel else 0
    upper = load_or_zero(args.D, where.head, channel, channel < channels)
    return ChannelSkip(per_channel, (upper, load_or_zero(args.D, where.head, channel + 8, channel + 8 < channels)))


@device
def _state_at(kernel: Sweep, args: SweepArguments, states: Tensor, lane: int, strip: int, row: int, slot: int) -> Matrix:
    if slot == NO_SLOT:
        return state_of(states, args.heads, row, strip_at(args.heads, lane * kernel.strips + strip))
    slots = args.carry.states
    return Matrix(slots.at(slot, strip, 0, 0), slots.dtype, slots.strides[2], slots.strides[3], TILE, kernel.dstate)


@device
def _receive_state(state: Floats, kernel: Sweep, args: SweepArguments, lane: int, strip: int, row: int, slot: int) -> None:
    if slot != NO_SLOT and args.schedule.handover == RELAY:
        while load_acquire(args.carry.flags + 4 * slot) < 4 * kernel.strips:
            pass
    source = _state_at(kernel, args, args.initial, lane, strip, row, slot)
    if source.rows > 0:
        load_matrix(state, source)
    else:
        clear(state)


@device
def _pass_on_state(state: Floats, kernel: Sweep, args: SweepArguments, lane: int, strip: int, row: int, slot: int) -> None:
    sink = _state_at(kernel, args, args.final, lane, strip, row, slot)
    if sink.rows > 0:
        store_matrix(sink, state)
    if slot != NO_SLOT and args.schedule.handover == RELAY:
        sync_warp()
        if elected():
            count_release(args.carry.flags + 4 * slot)
