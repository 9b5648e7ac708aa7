"""The gradients of B and C on Hopper. A block takes one side of one interval while its group's head tiles stream past.

For C's side, with i an own token and j an earlier one, and G = C B^T:

    dC_i = sum over head tiles of e_i (g_i S)  +  sum over j of W_ij B_j
    W_ij = sum over head tiles of V_ij dt_j,      V_ij = (g_i . x_j) 2**(s_i - s_j)

B's side is its mirror image, with x for g, E for S, and time reversed. The sums over head tiles stay in
registers, so each gradient is written once and in a fixed order. One warpgroup takes the chunk
next to the state. The other takes the far chunk, and with it the pairs that cross the interval's middle.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled, widen
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import FloatPair, global_float_quad_if
from ssdnumba.dsl.ptx.mma import mma_16x8x16
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.ptx.threads import claim_registers, release_registers, uniform
from ssdnumba.dsl.ptx.tma import declare_tensor_maps
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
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
from ssdnumba.dsl.tiles.products import finish, start_product, start_shared_product
from ssdnumba.dsl.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_PAIRS, TILE_VALUES, WARP, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import Tile, load_fragment, store_fragment
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.config import GradBC, GradBCArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    IntervalDecays,
    bc_products,
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_producers import load_interval, sum_interval_decays
from ssdnumba.ops.scan.kernels.intervals import (
    Task,
    gradient_of,
    store_bc_diagonal,
    store_state_dot,
    store_token_sums,
    task_of_block,
)
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT
from ssdnumba.ops.scan.kernels.units import inverse_of, round_in_unit, unit_of

CROSSING = 2  # among the tiles of G


def grad_bc(kernel: GradBC, args: GradBCArguments) -> None:
    declare_tensor_maps()
    task, warp = task_of_block(args.job), uniform(cuda.threadIdx.x // WARP)
    if task.interval.tokens == 0:
        return
    if cuda.threadIdx.x == 0:
        grad_bc_pipeline(kernel).set_up(tma_threads=1, producer_warps=1, consumer_warps=8)
        fence_for_async_readers()
    cuda.syncthreads()
    if warp < 4:
        release_registers(kernel.producer_registers)
        if warp > 0:
            sum_interval_decays(kernel, args.job, task, warp - 1)
        elif task.side == C_SIDE:
            load_interval(kernel, args.job, task, args.C_maps, args.B_maps)
        else:
            load_interval(kernel, args.job, task, args.B_maps, args.C_maps)
    else:
        claim_registers(kernel.consumer_registers)
        _take_chunk(kernel, args.job, task, far=warp >= 8)


@device
def _take_chunk(kernel: GradBC, job: GradBCJob, task: Task, far: bool) -> None:
    """Both warpgroups run one copy of this code. Two would overflow the instruction cache."""
    gradient, weights, products = floats(kernel.gradient_values), floats(TILE_VALUES), floats(TILE_VALUES)
    crossing_weights = states = floats(TILE_VALUES)  # the near chunk has no crossing pairs, so it takes <S, E>
    pipeline, chunk = grad_bc_pipeline(kernel), task.side ^ int(far)
    _multiply_bc(kernel, job, task, chunk, far)
    clear(gradient)
    clear(weights)
    clear(crossing_weights)
    first = head_tile_at(job.heads, task.first_head_tile)
    channel, state_row, joins = first.channel, first.head * job.heads.headdim + first.channel, False

    for position in range(1, task.head_tiles + 1):
        head_tile, left = task.first_head_tile + position - 1, job.heads.headdim - channel
        # It waits for the head's next tile, to share its pairs.
        waits = not joins and left > TILE and position < task.head_tiles
        inputs = inputs_at(kernel, pipeline.wait(position))
        decays = inputs.decays_of(chunk)
        own, bc = inputs.own.tile(chunk), own_bc(kernel, chunk)
        state_sums = _add_state_term(gradient, kernel, own, inputs.state, bc, decays)
        if not far:  # in flight across the loop's end, these loads would share a scoreboard with its wait
            _fetch_states(states, kernel, job, task, state_row, left)

        diagonal = pair_sums = 0.0, 0.0
        if not waits:
            _multiply_values(products, kernel, position, joins, chunk, chunk, is_last=not far)
            diagonal = own_diagonal(products)
            pair_sums = _add_pairs_within(weights, kernel, products, bc_products(kernel, chunk), decays, task.side)
            if far:
                _multiply_values(products, kernel, position, joins, chunk, 1 - chunk, is_last=True)
                more = _add_crossing_pairs(crossing_weights, kernel, products, decays, inputs.decays_of(1 - chunk))
                pair_sums = pair_sums[0] + more[0], pair_sums[1] + more[1]
            pipeline.release(position)
        store_token_sums(job, task, head_tile, chunk * CHUNK, state_sums, pair_sums, diagonal)
        if not far:
            store_state_dot(job, task, head_tile, _dot_states(kernel, states))
        channel, state_row, joins = channel + TILE if left > TILE else 0, state_row + min(left, TILE), waits

    stage = pipeline.wait(task.head_tiles + 1)
    _add_weighted_bc(gradient, kernel, weights, other_bc(kernel, stage, chunk), far)
    if far:
        _add_weighted_bc(gradient, kernel, crossing_weights, other_bc(kernel, stage, 1 - chunk), far)
    store_matrix(gradient_of(job, task, chunk * CHUNK, kernel.width), gradient)


@device
def _multiply_bc(kernel: GradBC, job: GradBCJob, task: Task, chunk: int, far: bool) -> None:
    """G, once for all head tiles. Its diagonal takes no part in the sums over pairs, and leaves in float32."""
    products, pairs, pipeline = floats(TILE_VALUES), words(TILE_PAIRS), grad_bc_pipeline(kernel)
    bc, stage = own_bc(kernel, chunk), pipeline.wait(0)
    start_shared_product(products, bc, other_bc(kernel, stage, chunk).transposed(), kernel.width, accumulate=False)
    finish(products)
    store_bc_diagonal(job, task, chunk * CHUNK, own_diagonal(products))
    clear_diagonal(products)
    round_into(pairs, kernel.element, products)
    store_fragment(bc_products(kernel, chunk), pairs)
    if far:
        start_shared_product(
            products, bc, other_bc(kernel, stage, 1 - chunk).transposed(), kernel.width, accumulate=False
        )
        finish(products)
        round_into(pairs, kernel.element, products)
        store_fragment(bc_products(kernel, CROSSING), pairs)
    pipeline.release(0)
    cuda.syncwarp()  # a warp reads back only its own rows


@device
def _multiply_values(
    products: Floats, kernel: GradBC, position: int, joins: bool, own: int, other: int, is_last: bool
) -> None:
    """g x^T between two chunks: over this position's head tile, and over the one before if it `joins` that."""
    inputs = inputs_at(kernel, grad_bc_pipeline(kernel).stage(position))
    start_shared_product(products, inputs.own.tile(own), inputs.other.tile(other).transposed(), TILE, accumulate=False)
    finish(products)
    if joins:
        inputs = inputs_at(kernel, grad_bc_pipeline(kernel).stage(position - 1))
        start_shared_product(
            products, inputs.own.tile(own), inputs.other.tile(other).transposed(), TILE, accumulate=True
        )
        finish(products)
        if is_last:
            grad_bc_pipeline(kernel).release(position - 1)


@device
def _add_state_term(
    gradient: Floats, kernel: GradBC, values: Tile, state: Tile, bc: Tile, decays: IntervalDecays
) -> FloatPair:
    """Returns each row's r or v: the decayed product, dotted with the token's own C or B."""
    products, pairs = floats(TILE_VALUES), words(TILE_PAIRS)
    decay, weight = at_rows(decays.state_decay), at_rows(decays.row_weight)
    upper, lower = 0.0, 0.0
    for part in unrolled(kernel.dstate_tiles):  # a whole product would not fit beside the sums over head tiles
        load_fragment(pairs, bc.tile(part))
        start_shared_product(products, values, state.tile(part), TILE, accumulate=False)
        finish(products)
        for pair in unrolled(len(pairs)):
            i, at = pair & 1, part * len(products) + 2 * pair
            low, high = unpack(kernel.element, pairs[pair])
            dotted = cuda.fma(products[2 * pair], low, cuda.fma(products[2 * pair + 1], high, lower if i else upper))
            upper, lower = (upper, dotted) if i else (dotted, lower)
            for e in range(2):
                gradient[at + e] = cuda.fma(products[2 * pair + e], decay[i] * weight[i], gradient[at + e])
        pin(gradient)
    return sum_rows(upper * decay[0], lower * decay[1])


@device
def _add_pairs_within(
    weights: Floats, kernel: GradBC, products: Floats, G: Tile, decays: IntervalDecays, side: int
) -> FloatPair:
    """Adds V dt to W. Returns each row's sum of G V, with the columns' weights."""
    pairs, sums, weight = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.row_weight)
    load_fragment(pairs, G)
    gap, backwards = opaque(fragment_row() - fragment_column()), side != C_SIDE
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        column_sums, column_weights = at_columns(decays.log_decay, j), at_columns(decays.column_weight, j)
        for i in range(2):
            bc = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at, ahead = 4 * j + 2 * i + e, 8 * (j - i) + e
                decayed = products[at] * exp2(sums[i] - column_sums[e]) * column_weights[e]
                value = cuda.selp((gap - side >= ahead) != backwards, decayed, 0.0)
                weights[at] = cuda.fma(value, weight[i], weights[at])
                summed = cuda.fma(value, bc[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper, lower)


@device
def _add_crossing_pairs(
    weights: Floats, kernel: GradBC, products: Floats, rows: IntervalDecays, columns: IntervalDecays
) -> FloatPair:
    """The same across the middle, where a decay is the product of a row's and a column's."""
    pairs, decay, weight = words(TILE_PAIRS), at_rows(rows.crossing), at_rows(rows.row_weight)
    load_fragment(pairs, bc_products(kernel, CROSSING))
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        factors = at_columns(columns.crossing, j)
        for i in range(2):
            bc = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at = 4 * j + 2 * i + e
                value = products[at] * factors[e]
                weights[at] = cuda.fma(value, decay[i] * weight[i], weights[at])
                summed = cuda.fma(value, bc[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper * decay[0], lower * decay[1])


@device
def _add_weighted_bc(gradient: Floats, kernel: GradBC, weights: Floats, bc: Tile, far: bool) -> None:
    pairs, unit = words(TILE_PAIRS), 1.0
    if kernel.is_float16:
        unit = unit_of(weights, barrier=1 + int(far))
        round_in_unit(pairs, weights, unit)
        scale(gradient, inverse_of(unit))
    else:
        round_into(pairs, kernel.element, weights)
    start_product(gradient, pairs, bc, accumulate=True)
    finish(gradient)
    scale(gradient, unit)


@device
def _fetch_states(states: Floats, kernel: GradBC, job: GradBCJob, task: Task, row: int, channels: int) -> None:
    """The bits of a head tile's S and E, 16 bytes of each in turn. The loaders have brought them into L2.

    A slot is dense, with a row for each channel of each head. Each side and part takes an equal run of the head tile.
    """
    (entering, leaving), row_bytes = task.interval.slots, 2 * job.heads.dstate
    S, E = job.sides[0].states.at(entering, 0, 0, 0), job.sides[1].states.at(leaving, 0, 0, 0)
    size = 0 if entering == NO_SLOT or leaving == NO_SLOT else min(channels, TILE) * row_bytes
    mine = 16 * ((2 * task.part + task.side) * kernel.state_quads * WARPGROUP + cuda.threadIdx.x % WARPGROUP)
    for k in unrolled(kernel.state_quads):
        offset, wanted = widen(row) * row_bytes + mine + 16 * WARPGROUP * k, mine + 16 * WARPGROUP * k < size
        set_quad(states, 2 * k, global_float_quad_if(wanted, S + offset))
        set_quad(states, 2 * k + 1, global_float_quad_if(wanted, E + offset))


@device
def _dot_states(kernel: GradBC, states: Floats) -> float:
    """A product's diagonal sums what the four threads of a row hold, with nothing to unpack."""
    upper = lower = 0.0, 0.0, 0.0, 0.0
    for k in unrolled(kernel.state_quads):
        S, E = bits_of_quad(quad_of(states, 2 * k)), bits_of_quad(quad_of(states, 2 * k + 1))
        upper = mma_16x8x16(kernel.element, S, (E[0], E[2]), upper)
        lower = mma_16x8x16(kernel.element, S, (E[1], E[3]), lower)
    return cuda.selp(fragment_row() & 1, upper[1] + lower[3], upper[0] + lower[2])
