"""The two warpgroups of `grad_bc` that sum over pairs of tokens. Each takes one chunk's rows.

The far chunk also has the pairs that cross the interval's middle. The one next to the state takes <S, E> instead.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, unrolled, widen
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import FloatPair, global_float_quad_if, set_shared_float, shared_quad
from ssdnumba.dsl.ptx.mma import mma_16x8x16
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier, uniform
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
    store_diagonal,
    sum_of_diagonal,
    sum_rows,
)
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_PAIRS, TILE_VALUES, WARP, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import LINE_BYTES, Tile, load_square, store_fragment, swizzled
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.config import GradBC
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    CONSUMER_THREADS,
    CROSSING,
    WEIGHTS_READY,
    IntervalDecays,
    bc_products,
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
    state_dots_at,
    weights_unit_at,
)
from ssdnumba.ops.scan.kernels.intervals import Task, store_bc_diagonal
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT
from ssdnumba.ops.scan.kernels.units import round_in_unit, unit_of


@device
def sum_pairs(kernel: GradBC, job: GradBCJob, task: Task, far: bool) -> None:
    """Both warpgroups run one copy of this code. Two would overflow the instruction cache."""
    weights, products = floats(TILE_VALUES), floats(TILE_VALUES)
    crossing_weights = their_state = floats(TILE_VALUES)
    pipeline, chunk = grad_bc_pipeline(kernel), task.side ^ int(far)
    _multiply_bc(kernel, job, task, chunk, far)
    clear(weights)
    clear(crossing_weights)
    first = head_tile_at(job.heads, task.first_head_tile)
    left, joins = uniform(job.heads.headdim - first.channel), False
    theirs = _their_state(kernel, job, task, first.head * job.heads.headdim + first.channel)
    for position in range(1, task.head_tiles + 1):
        # It waits for the head's next tile, to share its pairs.
        waits = not joins and left > TILE and position < task.head_tiles
        inputs = inputs_at(kernel, pipeline.wait(position))
        if not far:  # in flight across the loop's end, these loads would share a scoreboard with its wait
            _fetch_their_state(their_state, kernel, job, task, theirs, left)
        decays, diagonal, sums = inputs.decays_of(chunk), (0.0, 0.0), (0.0, 0.0)
        if not waits:
            _multiply_values(products, kernel, position, joins, chunk, chunk, is_last=not far)
            diagonal = own_diagonal(products)
            sums = _add_pairs_within(weights, kernel, products, bc_products(kernel, chunk), decays, task.side)
            if far:
                _multiply_values(products, kernel, position, joins, chunk, 1 - chunk, is_last=True)
                more = _add_crossing_pairs(crossing_weights, kernel, products, decays, inputs.decays_of(1 - chunk))
                sums = sums[0] + more[0], sums[1] + more[1]
        store_diagonal(inputs.sums_of(chunk).pairs, sums[0], sums[1])
        store_diagonal(inputs.sums_of(chunk).own, diagonal[0], diagonal[1])
        if not far:
            share = sum_of_diagonal(_dot_states(kernel, task, inputs.state, their_state))
            if cuda.laneid == 0:
                set_shared_float(
                    state_dots_at(kernel, pipeline.stage(position)) + 4 * (cuda.threadIdx.x // WARP & 3), share
                )
        if not waits:
            pipeline.release(position)
        theirs += 2 * job.heads.dstate * min(left, TILE) if theirs else 0
        left, joins = left - TILE if left > TILE else job.heads.headdim, waits
    _leave_weights(kernel, weights, chunk, far)
    if far:
        _leave_weights(kernel, crossing_weights, CROSSING, far)
    fence_for_async_readers()
    sync_named_barrier(WEIGHTS_READY, CONSUMER_THREADS)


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
def _add_pairs_within(
    weights: Floats, kernel: GradBC, products: Floats, G: Tile, decays: IntervalDecays, side: int
) -> FloatPair:
    """Adds V dt to W. Returns each row's sum of G V, with the columns' weights."""
    pairs, sums, weight = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.row_weight)
    gap, backwards = opaque(fragment_row() - fragment_column()), side != C_SIDE
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        if j & 1 == 0:  # all at once they would not fit in the registers
            set_quad(pairs, j >> 1, load_square(G, j >> 1))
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
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        if j & 1 == 0:
            set_quad(pairs, j >> 1, load_square(bc_products(kernel, CROSSING), j >> 1))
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
def _leave_weights(kernel: GradBC, weights: Floats, index: int, far: bool) -> None:
    pairs = words(TILE_PAIRS)
    if kernel.is_float16:
        unit = unit_of(weights, barrier=1 + int(far))
        round_in_unit(pairs, weights, unit)
        if cuda.threadIdx.x % WARPGROUP == 0:
            set_shared_float(weights_unit_at(kernel, index), unit)
    else:
        round_into(pairs, kernel.element, weights)
    cuda.syncwarp()
    store_fragment(bc_products(kernel, index), pairs)


@device
def _state_vector(kernel: GradBC, task: Task) -> tuple[int, int]:
    """This thread's first 16 bytes of a state: the channel, and their number in its row. Each side takes half."""
    index, in_a_row = cuda.threadIdx.x % WARPGROUP, kernel.width // 8
    return task.side * (TILE // 2) + index // in_a_row, index % in_a_row


@device
def _their_state(kernel: GradBC, job: GradBCJob, task: Task, row: int) -> Pointer:
    """This thread's first vector of E on C's side, or of S on B's. It is 0 if either state is.

    A slot is dense, with a row for each channel of each head. The other side's loader brings it into L2.
    """
    (entering, leaving), (channel, vector) = task.interval.slots, _state_vector(kernel, task)
    S, E = job.sides[0].states.at(entering, 0, 0, 0), job.sides[1].states.at(leaving, 0, 0, 0)
    column = task.part * kernel.width + 8 * vector
    if entering == NO_SLOT or leaving == NO_SLOT or column >= job.heads.dstate:
        return widen(0)
    return (E if task.side == C_SIDE else S) + 2 * (widen(row + channel) * job.heads.dstate + column)


@device
def _fetch_their_state(bits: Floats, kernel: GradBC, job: GradBCJob, task: Task, first: Pointer, channels: int) -> None:
    apart, left = kernel.state_rows, channels - _state_vector(kernel, task)[0] if first else 0
    for k in unrolled(kernel.state_quads):
        set_quad(bits, k, global_float_quad_if(k * apart < left, first + 2 * k * apart * job.heads.dstate))


@device
def _dot_states(kernel: GradBC, task: Task, own: Tile, theirs: Floats) -> float:
    """A product's diagonal sums what the four threads of a row hold, with nothing to unpack."""
    upper = lower = 0.0, 0.0, 0.0, 0.0
    channel, vector = _state_vector(kernel, task)
    first = own.tile(vector >> 3).address + swizzled(channel, vector & 7)
    for k in unrolled(kernel.state_quads):
        a, b = (
            shared_quad(first + k * kernel.state_rows * LINE_BYTES),
            bits_of_quad(quad_of(theirs, k)),
        )
        upper = mma_16x8x16(kernel.element, a, (b[0], b[2]), upper)
        lower = mma_16x8x16(kernel.element, a, (b[1], b[3]), lower)
    return cuda.selp(fragment_row() & 1, upper[1] + lower[3], upper[0] + lower[2])
