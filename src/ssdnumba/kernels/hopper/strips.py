"""The sweep's last warpgroups. Each keeps one strip's float32 state in registers.

Everything is transposed, as (channel, token). That makes the state the left operand of its
products, which may come from registers, so it never visits shared memory.
"""

from typing import NamedTuple

from ssdnumba.kernels.hopper.buffers import (
    Stage,
    gate_at,
    is_saved,
    output_at,
    rings_of,
    saved_slot,
    scores_at,
    stage_at,
    take_piece,
)
from ssdnumba.kernels.hopper.config import Sweep, SweepArguments
from ssdnumba.kernels.hopper.handover import pass_on_state, receive_state
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.kernels.spans import store_unit
from ssdnumba.ptx.memory import FloatPair, shared_float
from ssdnumba.ptx.registers import Floats, Words, floats, pin, words
from ssdnumba.ptx.threads import sync_threads
from ssdnumba.runtime.language import device, unrolled
from ssdnumba.tiles.activations import silu
from ssdnumba.tiles.decay import deferred_decay
from ssdnumba.tiles.elements import load_or_zero, unpack
from ssdnumba.tiles.fragments import (
    add_scaled_columns,
    add_scaled_rows,
    fragment_row,
    load_columns,
    round_into,
    scale,
    scale_columns,
    weigh_columns,
)
from ssdnumba.tiles.products import finish, finish_earlier, start_product
from ssdnumba.tiles.sizes import TILE_COLUMNS, TILE_PAIRS, TILE_VALUES, WARPGROUP
from ssdnumba.tiles.swizzled import load_fragment, store_fragment
from ssdnumba.tiles.units import round_in_unit, unit_of


class Turns(NamedTuple):
    """Of the rings with these names."""

    inputs: int
    scores: int
    outputs: int


class ChannelSkip(NamedTuple):
    """D at this thread's two channels. A D per head comes with the scores."""

    per_channel: bool
    weights: FloatPair


@device
def scan_strip(kernel: Sweep, args: SweepArguments, strip: int, pieces: int) -> None:
    state, rounded = floats(kernel.state_values), words(kernel.state_pairs)
    turn, score_turn, output_turn = 0, 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skip = _channel_skip(kernel, args, piece.lane, strip)
        receive_state(state, kernel, args, piece, strip)
        decay = 1.0
        for _ in range(piece.first_tile, piece.first_output_tile):
            decay *= _advance_tile(state, kernel, strip, turn)
            turn += 1
        for tile in range(piece.first_output_tile, piece.end_tile):
            saves = is_saved(kernel, args.spans, piece, tile)
            if kernel.makes_output:
                unit = _round_state(rounded, kernel, state, strip)
                if saves and kernel.carries_float16_gradient:
                    slot = saved_slot(kernel, args.spans, piece, tile)
                    store_unit(args.spans, slot, piece.lane * kernel.strips + strip, 0, unit)
                _scan_tile(state, rounded, unit, kernel, strip, skip, Turns(turn, score_turn, output_turn), saves)
                score_turn += 1
            else:
                if saves:
                    round_into(rounded, kernel.element, state)
                    _save_state(rounded, kernel, strip, output_turn)
                _advance_tile(state, kernel, strip, turn)
            output_turn += int(kernel.makes_output) + (kernel.state_blocks if saves else 0)
            turn += 1
        pass_on_state(state, kernel, args, piece, strip, decay)


@device
def _round_state(rounded: Words, kernel: Sweep, state: Floats, strip: int) -> float:
    """Returns its unit."""
    if not kernel.carries_float16_gradient:
        round_into(rounded, kernel.element, state)
        return 1.0
    unit = unit_of(state, 1 + strip)
    round_in_unit(rounded, state, unit)
    return unit


@device
def _scan_tile(
    state: Floats, rounded: Words, unit: float, kernel: Sweep, strip: int, skip: ChannelSkip, turns: Turns, saves: bool
) -> None:
    """y = (S C^T) 2**s + x scores + D x, and S = S 2**s_last + (x weights) B.

    A warp's reads of shared memory queue behind its own products. So each product starts after the
    reads for the arithmetic that is to overlap it. Nothing may touch a product's registers before its
    wait, not even to read them, so the rounded state is saved only then.
    """
    y, x, weighted_x = floats(TILE_VALUES), words(TILE_PAIRS), words(TILE_PAIRS)
    weights, decays, diagonal = floats(TILE_COLUMNS), floats(TILE_COLUMNS), floats(TILE_COLUMNS)
    element, rings = kernel.element, rings_of(kernel)
    output_turn = turns.outputs + (kernel.state_blocks if saves else 0)

    stage = stage_at(kernel, rings.inputs.wait_until_full(turns.inputs), strip)
    if not kernel.wide:
        decay = _read_update(x, weights, stage)
    start_product(y, rounded, stage.C.transposed(), False)
    if kernel.wide:  # its rounded state leaves no registers for x until the product is done
        finish(y)
        if saves:
            _save_state(rounded, kernel, strip, turns.outputs)
        decay = _read_update(x, weights, stage)
    weigh_columns(weighted_x, x, element, weights)
    scale(state, decay)
    pin(weighted_x)  # before the wait, which queues behind the product too
    pin(state)

    scores = scores_at(kernel, rings.scores.wait_until_full(turns.scores), strip)
    if not kernel.has_spare_registers:  # x and the factors take those of the rounded state
        finish(y)
        if saves and not kernel.wide:
            _save_state(rounded, kernel, strip, turns.outputs)
        load_fragment(x, stage.x.transposed())
    load_columns(decays, stage.decays.out_of_state)
    load_columns(diagonal, scores.diagonal)
    start_product(state, weighted_x, stage.B, True)
    if kernel.has_spare_registers:
        finish_earlier(y)
        if saves:
            _save_state(rounded, kernel, strip, turns.outputs)
    scale(decays, unit)
    scale_columns(y, decays)
    add_scaled_columns(y, element, x, diagonal)
    if skip.per_channel:
        load_fragment(x, stage.x.transposed())  # with this ptxas branches, and the usual case pays nothing
        add_scaled_rows(y, element, x, skip.weights)

    start_product(y, x, scores.others, True)
    slot = _wait_for_output(kernel, output_turn)
    finish(y)
    pin(state)
    _apply_deferred_decay(state, kernel, stage)
    rings.inputs.release(turns.inputs)
    rings.scores.release(turns.scores)
    _write_output(y, kernel, slot, strip)
    rings.outputs.publish(output_turn)


@device
def _advance_tile(state: Floats, kernel: Sweep, strip: int, turn: int) -> float:
    """The state's part alone. Returns the tile's decay."""
    x, weighted_x, weights = words(TILE_PAIRS), words(TILE_PAIRS), floats(TILE_COLUMNS)
    inputs = rings_of(kernel).inputs
    stage = stage_at(kernel, inputs.wait_until_full(turn), strip)
    decay = _read_update(x, weights, stage)
    weigh_columns(weighted_x, x, kernel.element, weights)
    scale(state, decay)
    start_product(state, weighted_x, stage.B, True)
    finish(state)
    decay *= _apply_deferred_decay(state, kernel, stage)
    inputs.release(turn)
    return decay


@device
def _wait_for_output(kernel: Sweep, turn: int) -> int:
    """A slot for y. With a gate it holds z."""
    rings = rings_of(kernel)
    return rings.gates.wait_until_full(turn) if kernel.gated else rings.outputs.wait_until_empty(turn)


@device
def _apply_deferred_decay(state: Floats, kernel: Sweep, stage: Stage) -> float:
    decay = deferred_decay(stage.decays) if kernel.carries_float16_gradient else 1.0
    if decay != 1.0:  # without a branch ptxas scales into new registers, and a wide state spills
        scale(state, decay)
        pin(state)
    return decay


@device
def _save_state(rounded: Words, kernel: Sweep, strip: int, turn: int) -> None:
    """One block at a time, through the output's buffers."""
    pairs, outputs = words(TILE_PAIRS), rings_of(kernel).outputs
    for block in unrolled(kernel.state_blocks):
        for i in range(len(pairs)):
            pairs[i] = rounded[block * len(pairs) + i]
        store_fragment(output_at(kernel, outputs.wait_until_empty(turn + block), strip), pairs)
        outputs.publish(turn + block)


@device
def _read_update(x: Words, weights: Floats, stage: Stage) -> float:
    load_fragment(x, stage.x.transposed())
    load_columns(weights, stage.decays.into_state)
    return shared_float(stage.tile_decay)


@device
def _write_output(y: Floats, kernel: Sweep, slot: int, strip: int) -> None:
    pairs = words(TILE_PAIRS)
    if kernel.gated:
        load_fragment(pairs, gate_at(kernel, slot, strip).transposed())
        for i in range(len(pairs)):
            low, high = unpack(kernel.element, pairs[i])
            y[2 * i] *= silu(low)
            y[2 * i + 1] *= silu(high)
        if kernel.time_fastest != kernel.time_fastest_output:
            sync_threads(1 + strip, WARPGROUP)  # this warp's y lands on the other warps' z
    round_into(pairs, kernel.element, y)
    store_fragment(output_at(kernel, slot, strip).transposed(), pairs)


@device
def _channel_skip(kernel: Sweep, args: SweepArguments, lane: int, strip: int) -> ChannelSkip:
    where, per_channel = strip_at(args.heads, lane * kernel.strips + strip), args.D.strides[1] != 0
    channel, channels = where.channel + fragment_row(), args.heads.headdim if per_channel else 0
    upper = load_or_zero(args.D, where.head, channel, channel < channels)
    return ChannelSkip(per_channel, (upper, load_or_zero(args.D, where.head, channel + 8, channel + 8 < channels)))
