"""The gradients of B and C on Hopper. A block takes one side of one interval while its group's head tiles stream past.

For C's side, with i an own token and j an earlier one, and G = C B^T:

    dC_i = sum over head tiles of e_i (g_i S)  +  sum over j of W_ij B_j
    W_ij = sum over head tiles of V_ij dt_j,      V_ij = (g_i . x_j) 2**(s_i - s_j)

B's side is its mirror image, with x for g, E for S, and time reversed. The sums over head tiles stay in
registers, so each gradient is written once and in a fixed order. One warpgroup keeps the gradient, and adds
the states' terms. Two more make W (`grad_bc_pairs.py`), and hand it over at the end.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import shared_float
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.ptx.threads import (
    claim_registers,
    join_earlier_kernels,
    release_registers,
    sync_named_barrier,
    uniform,
)
from ssdnumba.dsl.ptx.tma import declare_tensor_maps
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    at_rows,
    clear,
    store_diagonal,
    store_matrix,
    sum_rows,
)
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_PAIRS, TILE_VALUES, WARP
from ssdnumba.dsl.tiles.swizzled import load_fragment
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.hopper.config import GradBC, GradBCArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    CONSUMER_THREADS,
    CROSSING,
    WEIGHTS_READY,
    Inputs,
    bc_products,
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
    weights_unit_at,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_pairs import sum_pairs
from ssdnumba.ops.scan.kernels.hopper.grad_bc_producers import load_interval, sum_interval_decays
from ssdnumba.ops.scan.kernels.intervals import Task, gradient_of, task_of_block


def grad_bc(kernel: GradBC, args: GradBCArguments) -> None:
    declare_tensor_maps()
    join_earlier_kernels(kernel)
    task, warp = task_of_block(args.job), uniform(cuda.threadIdx.x // WARP)
    if task.interval.tokens == 0:
        return
    if cuda.threadIdx.x == 0:
        grad_bc_pipeline(kernel).set_up(tma_threads=1, producer_warps=1, consumer_warps=CONSUMER_THREADS // WARP)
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
    elif warp < 8:
        claim_registers(kernel.gradient_registers)
        _sum_gradients(kernel, args.job, task)
    else:
        claim_registers(kernel.pair_registers)
        sum_pairs(kernel, args.job, task, far=warp >= 12)


@device
def _sum_gradients(kernel: GradBC, job: GradBCJob, task: Task) -> None:
    first, second, pipeline = floats(kernel.gradient_values), floats(kernel.gradient_values), grad_bc_pipeline(kernel)
    columns = job.heads.dstate - task.part * kernel.width
    clear(first)
    clear(second)
    pipeline.wait(0)
    pipeline.release(0)
    for position in range(1, task.head_tiles + 1):
        inputs = inputs_at(kernel, pipeline.wait(position))
        _add_state_term(first, kernel, inputs, 0, columns)
        _add_state_term(second, kernel, inputs, 1, columns if task.interval.live > CHUNK else 0)
        pipeline.release(position)
    stage = pipeline.wait(task.head_tiles + 1)
    sync_named_barrier(WEIGHTS_READY, CONSUMER_THREADS)
    _finish_chunk(first, kernel, job, task, stage, 0)
    _finish_chunk(second, kernel, job, task, stage, 1)


@device
def _add_state_term(gradient: Floats, kernel: GradBC, inputs: Inputs, chunk: int, columns: int) -> None:
    """It leaves each row's r or v: the decayed product, dotted with the token's own C or B."""
    values, state, bc, decays = inputs.own.tile(chunk), inputs.state, own_bc(kernel, chunk), inputs.decays_of(chunk)
    products, pairs = floats(TILE_VALUES), words(TILE_PAIRS)
    decay, weight = at_rows(decays.state_decay), at_rows(decays.row_weight)
    upper, lower = 0.0, 0.0
    for part in unrolled(kernel.dstate_tiles):  # a whole product would not fit beside the sums over head tiles
        if part * TILE >= columns:  # the branch also keeps ptxas from overlapping the parts, which would spill
            continue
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
def _finish_chunk(gradient: Floats, kernel: GradBC, job: GradBCJob, task: Task, stage: int, chunk: int) -> None:
    """Adds W times the other side's B or C: the chunk's own, and for the far chunk the near one's too."""
    products = floats(TILE_VALUES)
    for crosses in range(1 + (chunk ^ task.side)):
        index, bc = CROSSING if crosses else chunk, other_bc(kernel, stage, chunk ^ crosses)
        unit = shared_float(weights_unit_at(kernel, index)) if kernel.is_float16 else 1.0
        for part in unrolled(kernel.dstate_tiles):
            if part * TILE < job.heads.dstate - task.part * kernel.width:
                start_shared_product(products, bc_products(kernel, index), bc.tile(part), TILE, accumulate=False)
                finish(products)
                for i in range(len(products)):
                    gradient[part * len(products) + i] = cuda.fma(products[i], unit, gradient[part * len(products) + i])
    store_matrix(gradient_of(job, task, chunk * CHUNK, kernel.width), gradient)
