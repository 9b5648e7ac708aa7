"""The gradients of B and C on Hopper. A block takes one side of one span while its group's strips stream past.

For C's side, with i an own token and j an earlier one, and G = C B^T:

    dC_i = sum over strips of e_i (g_i S)  +  sum over j of W_ij B_j
    W_ij = sum over strips of V_ij dt_j,      V_ij = (g_i . x_j) 2**(s_i - s_j)

B's side is its mirror image, with x for g, E for S, and time reversed. The sums over strips stay in
registers, so each gradient is written once and in a fixed order. One warpgroup takes the tile
next to the state. The other takes the far tile, and with it the pairs that cross the span's middle.
"""

from ssdnumba.kernels.arguments import C_SIDE, KeyWork
from ssdnumba.kernels.hopper.config import KeyArguments, KeyGradients
from ssdnumba.kernels.hopper.key_buffers import SpanDecays, key_products, key_ring, key_stage, other_keys, own_keys
from ssdnumba.kernels.hopper.key_movers import load_span, sum_span_decays
from ssdnumba.kernels.schedule import NO_SLOT
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.kernels.spans import (
    Task,
    gradient_of,
    store_key_diagonal,
    store_state_dot,
    store_token_sums,
    task_of_block,
)
from ssdnumba.ptx.arithmetic import exp2, fma, opaque, select
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import FloatPair, global_float_quad_if
from ssdnumba.ptx.mma import mma_16x8x16
from ssdnumba.ptx.registers import Floats, floats, pin, words
from ssdnumba.ptx.threads import claim_registers, release_registers, sync_block, sync_warp, thread_index, uniform
from ssdnumba.ptx.tma import declare_tensor_maps
from ssdnumba.runtime.language import device, unrolled, widen
from ssdnumba.tiles.elements import unpack
from ssdnumba.tiles.fragments import (
    at_columns,
    at_rows,
    clear,
    clear_diagonal,
    fragment_column,
    fragment_row,
    own_diagonal,
    round_into,
    scale,
    store_matrix,
    sum_rows,
)
from ssdnumba.tiles.products import finish, start_product, start_shared_product
from ssdnumba.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.tiles.sizes import TILE, TILE_PAIRS, TILE_VALUES, WARP, WARPGROUP
from ssdnumba.tiles.swizzled import Tile, load_fragment, store_fragment
from ssdnumba.tiles.units import inverse_of, round_in_unit, unit_of

CROSSING = 2  # among the products of keys


def key_gradients(kernel: KeyGradients, args: KeyArguments) -> None:
    declare_tensor_maps()
    task, warp = task_of_block(args.work), uniform(thread_index() // WARP)
    if task.span.tokens == 0:
        return
    if thread_index() == 0:
        key_ring(kernel).set_up(1, 1, 8)
        fence_for_async_readers()
    sync_block()
    if warp < 4:
        release_registers(kernel.mover_registers)
        if warp > 0:
            sum_span_decays(kernel, args.work, task, warp - 1)
        elif task.side == C_SIDE:
            load_span(kernel, args.work, task, args.C_maps, args.B_maps)
        else:
            load_span(kernel, args.work, task, args.B_maps, args.C_maps)
    else:
        claim_registers(kernel.tile_registers)
        _take_tile(kernel, args.work, task, warp >= 8)


@device
def _take_tile(kernel: KeyGradients, work: KeyWork, task: Task, far: bool) -> None:
    """Both warpgroups run one copy of this code. Two would overflow the instruction cache."""
    gradient, weights, products = floats(kernel.gradient_values), floats(TILE_VALUES), floats(TILE_VALUES)
    crossing_weights = states = floats(TILE_VALUES)  # the near tile has no crossing pairs, so it takes <S, E>
    ring, tile = key_ring(kernel), task.side ^ int(far)
    _multiply_keys(kernel, work, task, tile, far)
    clear(gradient)
    clear(weights)
    clear(crossing_weights)
    first = strip_at(work.heads, task.first_strip)
    channel, state_row, joins = first.channel, first.head * work.heads.headdim + first.channel, False

    for turn in range(1, task.strips + 1):
        strip, left = task.first_strip + turn - 1, work.heads.headdim - channel
        waits = not joins and left > TILE and turn < task.strips  # for the head's next strip, to share its pairs
        stage = key_stage(kernel, ring.wait_until_full(turn))
        decays = stage.decays_of(tile)
        own, keys = stage.own.block(tile), own_keys(kernel, tile)
        state_sums = _add_state_term(gradient, kernel, own, stage.state, keys, decays)
        if not far:  # in flight across the loop's end, these loads would share a scoreboard with its wait
            _fetch_states(states, kernel, work, task, state_row, left)

        diagonal = pair_sums = 0.0, 0.0
        if not waits:
            _multiply_values(products, kernel, turn, joins, tile, tile, not far)
            diagonal = own_diagonal(products)
            pair_sums = _add_pairs_within(weights, kernel, products, key_products(kernel, tile), decays, task.side)
            if far:
                _multiply_values(products, kernel, turn, joins, tile, 1 - tile, True)
                more = _add_crossing_pairs(crossing_weights, kernel, products, decays, stage.decays_of(1 - tile))
                pair_sums = pair_sums[0] + more[0], pair_sums[1] + more[1]
            ring.release(turn)
        store_token_sums(work, task, strip, tile * TILE, state_sums, pair_sums, diagonal)
        if not far:
            store_state_dot(work, task, strip, _dot_states(kernel, states))
        channel, state_row, joins = channel + TILE if left > TILE else 0, state_row + min(left, TILE), waits

    slot = ring.wait_until_full(task.strips + 1)
    _add_weighted_keys(gradient, kernel, weights, other_keys(kernel, slot, tile), far)
    if far:
        _add_weighted_keys(gradient, kernel, crossing_weights, other_keys(kernel, slot, 1 - tile), far)
    store_matrix(gradient_of(work, task, tile * TILE, kernel.width), gradient)


@device
def _multiply_keys(kernel: KeyGradients, work: KeyWork, task: Task, tile: int, far: bool) -> None:
    """G, once for all strips. Its diagonal takes no part in the sums over pairs, and leaves in float32."""
    products, pairs, ring = floats(TILE_VALUES), words(TILE_PAIRS), key_ring(kernel)
    keys, slot = own_keys(kernel, tile), ring.wait_until_full(0)
    start_shared_product(products, keys, other_keys(kernel, slot, tile).transposed(), kernel.width, False)
    finish(products)
    store_key_diagonal(work, task, tile * TILE, own_diagonal(products))
    clear_diagonal(products)
    round_into(pairs, kernel.element, products)
    store_fragment(key_products(kernel, tile), pairs)
    if far:
        start_shared_product(products, keys, other_keys(kernel, slot, 1 - tile).transposed(), kernel.width, False)
        finish(products)
        round_into(pairs, kernel.element, products)
        store_fragment(key_products(kernel, CROSSING), pairs)
    ring.release(0)
    sync_warp()  # a warp reads back only its own rows


@device
def _multiply_values(
    products: Floats, kernel: KeyGradients, turn: int, joins: bool, own: int, other: int, is_last: bool
) -> None:
    """g x^T between two tiles: over this turn's strip, and over the one before if it `joins` that."""
    stage = key_stage(kernel, key_ring(kernel).slot(turn))
    start_shared_product(products, stage.own.block(own), stage.other.block(other).transposed(), TILE, False)
    finish(products)
    if joins:
        stage = key_stage(kernel, key_ring(kernel).slot(turn - 1))
        start_shared_product(products, stage.own.block(own), stage.other.block(other).transposed(), TILE, True)
        finish(products)
        if is_last:
            key_ring(kernel).release(turn - 1)


@device
def _add_state_term(
    gradient: Floats, kernel: KeyGradients, values: Tile, state: Tile, keys: Tile, decays: SpanDecays
) -> FloatPair:
    """Returns each row's r or v: the decayed product, dotted with the token's own key."""
    products, pairs = floats(TILE_VALUES), words(TILE_PAIRS)
    decay, weight = at_rows(decays.state_decay), at_rows(decays.row_weight)
    upper, lower = 0.0, 0.0
    for block in unrolled(kernel.blocks):  # a whole product would not fit beside the sums over strips
        load_fragment(pairs, keys.block(block))
        start_shared_product(products, values, state.block(block), TILE, False)
        finish(products)
        for pair in unrolled(len(pairs)):
            i, at = pair & 1, block * len(products) + 2 * pair
            low, high = unpack(kernel.element, pairs[pair])
            dotted = fma(products[2 * pair], low, fma(products[2 * pair + 1], high, lower if i else upper))
            upper, lower = (upper, dotted) if i else (dotted, lower)
            for e in range(2):
                gradient[at + e] = fma(products[2 * pair + e], decay[i] * weight[i], gradient[at + e])
        pin(gradient)
    return sum_rows(upper * decay[0], lower * decay[1])


@device
def _add_pairs_within(
    weights: Floats, kernel: KeyGradients, products: Floats, G: Tile, decays: SpanDecays, side: int
) -> FloatPair:
    """Adds V dt to W. Returns each row's sum of G V, with the columns' weights."""
    pairs, sums, weight = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.row_weight)
    load_fragment(pairs, G)
    gap, backwards = opaque(fragment_row() - fragment_column()), side != C_SIDE
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        column_sums, column_weights = at_columns(decays.log_decay, j), at_columns(decays.column_weight, j)
        for i in range(2):
            keys = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at, ahead = 4 * j + 2 * i + e, 8 * (j - i) + e
                decayed = products[at] * exp2(sums[i] - column_sums[e]) * column_weights[e]
                value = select((gap - side >= ahead) != backwards, decayed, 0.0)
                weights[at] = fma(value, weight[i], weights[at])
                summed = fma(value, keys[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper, lower)


@device
def _add_crossing_pairs(
    weights: Floats, kernel: KeyGradients, products: Floats, rows: SpanDecays, columns: SpanDecays
) -> FloatPair:
    """The same across the middle, where a decay is the product of a row's and a column's."""
    pairs, decay, weight = words(TILE_PAIRS), at_rows(rows.crossing), at_rows(rows.row_weight)
    load_fragment(pairs, key_products(kernel, CROSSING))
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        factors = at_columns(columns.crossing, j)
        for i in range(2):
            keys = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at = 4 * j + 2 * i + e
                value = products[at] * factors[e]
                weights[at] = fma(value, decay[i] * weight[i], weights[at])
                summed = fma(value, keys[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper * decay[0], lower * decay[1])


@device
def _add_weighted_keys(gradient: Floats, kernel: KeyGradients, weights: Floats, keys: Tile, far: bool) -> None:
    pairs, unit = words(TILE_PAIRS), 1.0
    if kernel.is_float16:
        unit = unit_of(weights, 1 + int(far))
        round_in_unit(pairs, weights, unit)
        scale(gradient, inverse_of(unit))
    else:
        round_into(pairs, kernel.element, weights)
    start_product(gradient, pairs, keys, True)
    finish(gradient)
    scale(gradient, unit)


@device
def _fetch_states(states: Floats, kernel: KeyGradients, work: KeyWork, task: Task, row: int, channels: int) -> None:
    """The bits of a strip's S and E, 16 bytes of each in turn. The loaders have brought them into L2.

    A slot is dense, with a row for each channel of each head. Each side and part takes an equal run of the strip.
    """
    (entering, leaving), row_bytes = task.span.slots, 2 * work.heads.dstate
    S, E = work.sides[0].states.at(entering, 0, 0, 0), work.sides[1].states.at(leaving, 0, 0, 0)
    size = 0 if entering == NO_SLOT or leaving == NO_SLOT else min(channels, TILE) * row_bytes
    mine = 16 * ((2 * task.part + task.side) * kernel.state_quads * WARPGROUP + thread_index() % WARPGROUP)
    for step in unrolled(kernel.state_quads):
        offset, wanted = widen(row) * row_bytes + mine + 16 * WARPGROUP * step, mine + 16 * WARPGROUP * step < size
        set_quad(states, 2 * step, global_float_quad_if(wanted, S + offset))
        set_quad(states, 2 * step + 1, global_float_quad_if(wanted, E + offset))


@device
def _dot_states(kernel: KeyGradients, states: Floats) -> float:
    """A product's diagonal sums what the four threads of a row hold, with nothing to unpack."""
    upper = lower = 0.0, 0.0, 0.0, 0.0
    for step in unrolled(kernel.state_quads):
        S, E = bits_of_quad(quad_of(states, 2 * step)), bits_of_quad(quad_of(states, 2 * step + 1))
        upper = mma_16x8x16(kernel.element, S, (E[0], E[2]), upper)
        lower = mma_16x8x16(kernel.element, S, (E[1], E[3]), lower)
    return select(fragment_row() & 1, upper[1] + lower[3], upper[0] + lower[2])
