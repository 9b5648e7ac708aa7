"""The gradients of B and C on Hopper. A block takes one side of one interval while its group's head tiles stream past.

For C's side, with i an own token and j an earlier one, and G = C B^T:

    dC_i = sum over head tiles of e_i (g_i S)  +  sum over j of W_ij B_j
    W_ij = sum over head tiles of V_ij dt_j,      V_ij = (g_i . x_j) 2**(s_i - s_j)

B's side is its mirror image, with x for g, E for S, and time reversed. The sums over head tiles stay in
registers, so each gradient is written once and in a fixed order. One warpgroup takes the chunk
next to the state. The other takes the far chunk, and with it the pairs that cross the interval's middle.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import set_shared_float
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.ptx.threads import (
    claim_registers,
    join_earlier_kernels,
    release_registers,
    uniform,
)
from ssdnumba.dsl.ptx.tma import declare_tensor_maps
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    at_rows,
    clear,
    own_diagonal,
    round_into,
    scale,
    store_diagonal,
    store_matrix,
    sum_of_diagonal,
    sum_rows,
)
from ssdnumba.dsl.tiles.products import finish, start_product, start_shared_product
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_PAIRS, TILE_VALUES, WARP
from ssdnumba.dsl.tiles.swizzled import Tile, load_fragment
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.config import GradBC, GradBCArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    Inputs,
    bc_products,
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
    state_dots_at,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_pairs import (
    add_crossing_pairs,
    add_pairs_within,
    multiply_bc,
    multiply_values,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_producers import load_interval, sum_interval_decays
from ssdnumba.ops.scan.kernels.hopper.grad_bc_states import dot_states, fetch_their_state, their_state_at
from ssdnumba.ops.scan.kernels.intervals import Task, gradient_of, task_of_block
from ssdnumba.ops.scan.kernels.units import inverse_of, round_in_unit, unit_of


def grad_bc(kernel: GradBC, args: GradBCArguments) -> None:
    declare_tensor_maps()
    join_earlier_kernels(kernel)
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
    crossing_weights = their_state = floats(TILE_VALUES)  # the near chunk has no crossing pairs, so it takes <S, E>
    pipeline, chunk = grad_bc_pipeline(kernel), task.side ^ int(far)
    multiply_bc(kernel, job, task, chunk, far)
    clear(gradient)
    clear(weights)
    clear(crossing_weights)
    first = head_tile_at(job.heads, task.first_head_tile)
    left, joins = uniform(job.heads.headdim - first.channel), False
    theirs = their_state_at(kernel, job, task, first.head * job.heads.headdim + first.channel)
    for position in range(1, task.head_tiles + 1):
        # It waits for the head's next tile, to share its pairs.
        waits = not joins and left > TILE and position < task.head_tiles
        inputs = inputs_at(kernel, pipeline.wait(position))
        if not far:  # in flight across the loop's end, these loads would share a scoreboard with its wait
            fetch_their_state(their_state, kernel, job, task, theirs, left)
        _add_state_term(gradient, kernel, inputs, chunk)
        decays, diagonal, sums = inputs.decays_of(chunk), (0.0, 0.0), (0.0, 0.0)
        if not waits:
            multiply_values(products, kernel, position, joins, chunk, chunk, is_last=not far)
            diagonal = own_diagonal(products)
            sums = add_pairs_within(weights, kernel, products, bc_products(kernel, chunk), decays, task.side)
            if far:
                multiply_values(products, kernel, position, joins, chunk, 1 - chunk, is_last=True)
                more = add_crossing_pairs(crossing_weights, kernel, products, decays, inputs.decays_of(1 - chunk))
                sums = sums[0] + more[0], sums[1] + more[1]
        store_diagonal(inputs.sums_of(chunk).pairs, sums[0], sums[1])
        store_diagonal(inputs.sums_of(chunk).own, diagonal[0], diagonal[1])
        if not far:
            share = sum_of_diagonal(dot_states(kernel, task, inputs.state, their_state))
            if cuda.laneid == 0:
                set_shared_float(
                    state_dots_at(kernel, pipeline.stage(position)) + 4 * (cuda.threadIdx.x // WARP & 3), share
                )
        if not waits:
            pipeline.release(position)
        theirs += 2 * job.heads.dstate * min(left, TILE) if theirs else 0
        left, joins = left - TILE if left > TILE else job.heads.headdim, waits
    stage = pipeline.wait(task.head_tiles + 1)
    _add_weighted_bc(gradient, kernel, weights, other_bc(kernel, stage, chunk), far)
    if far:
        _add_weighted_bc(gradient, kernel, crossing_weights, other_bc(kernel, stage, 1 - chunk), far)
    store_matrix(gradient_of(job, task, chunk * CHUNK, kernel.width), gradient)


@device
def _add_state_term(gradient: Floats, kernel: GradBC, inputs: Inputs, chunk: int) -> None:
    """It leaves each row's r or v: the decayed product, dotted with the token's own C or B."""
    values, state, bc, decays = inputs.own.tile(chunk), inputs.state, own_bc(kernel, chunk), inputs.decays_of(chunk)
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
    upper, lower = sum_rows(upper * decay[0], lower * decay[1])
    store_diagonal(inputs.sums_of(chunk).through_state, upper, lower)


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
