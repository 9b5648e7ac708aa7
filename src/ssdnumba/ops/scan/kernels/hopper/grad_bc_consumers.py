"""The consumers of `grad_bc`: a warpgroup for the pairs within the chunks, and one for each chunk's gradients."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import FloatPair, set_shared_float, shared_float, shared_quad
from ssdnumba.dsl.ptx.mma import mma_16x8x16
from ssdnumba.dsl.ptx.registers import Floats, floats, part_of, pin, words
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import at_rows, clear, holds_diagonal, scale, store_row_sums
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.sizes import CHUNK, HALF, HALF_PAIRS, HALF_VALUES, TILE, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import load_half, store_through
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    bc_at,
    inputs_at,
    pipelines_of,
    unit_at,
    vectors_at,
    weights_at,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC
from ssdnumba.ops.scan.kernels.hopper.grad_bc_panels import (
    CROSSING,
    WITHIN_VALUES,
    add_pairs,
    crossing_panel,
    multiply_bc,
    panel_within,
    store_weights,
)
from ssdnumba.ops.scan.kernels.intervals import Task, gradient_of
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of


@device
def sum_pairs_within(kernel: GradBC, job: GradBCJob, task: Task, warp: int) -> None:
    W, pipelines = floats(WITHIN_VALUES), pipelines_of(kernel)
    clear(W)
    pin(W)  # or ptxas 13.0 adds a fence to the first product
    pipelines.bc.wait(0)
    for index in unrolled(CROSSING):
        multiply_bc(kernel, job, task, panel_within(index, warp))
    for position in range(task.head_tiles):
        stage = pipelines.inputs.wait(position)
        _, sums = vectors_at(kernel, stage)
        _dot_states(sums.state_dots, kernel, stage)
        for index in unrolled(CROSSING):
            upper, lower = add_pairs(part_of(W, HALF_VALUES, index), kernel, stage, panel_within(index, warp))
            store_row_sums(sums.rows_of(index), upper, lower)
        pipelines.inputs.release(position)
    unit = _divide_by_unit(W, kernel, warpgroups=1)
    if kernel.is_float16 and cuda.threadIdx.x % WARPGROUP == 0:
        set_shared_float(unit_at(kernel), unit)
    stage = pipelines.inputs.acquire(task.head_tiles)
    for index in unrolled(CROSSING):
        store_weights(kernel, part_of(W, HALF_VALUES, index), stage, panel_within(index, opaque(warp)))
    fence_for_async_readers()
    pipelines.weights.commit(0)


@device
def sum_gradients(kernel: GradBC, job: GradBCJob, task: Task, chunk: int, warp: int) -> None:
    """It also takes one of the two crossing panels."""
    dC, dB, W = floats(kernel.gradient_values), floats(kernel.gradient_values), floats(HALF_VALUES)
    pipelines = pipelines_of(kernel)
    pipelines.bc.wait(0)
    multiply_bc(kernel, job, task, crossing_panel(chunk, warp))
    clear(dC)
    clear(dB)
    clear(W)
    for position in range(task.head_tiles):
        stage, own = pipelines.inputs.wait(position), opaque(chunk)  # hoisted addresses would spill
        decays, sums = vectors_at(kernel, stage)
        upper, lower = add_pairs(W, kernel, stage, crossing_panel(own, warp))
        for_B, dt = decays.with_state(B_SIDE, own), at_rows(decays.dt + 4 * CHUNK * own)
        store_row_sums(opaque(sums.rows_of(CROSSING + own)), upper, lower)
        upper, lower = _add_state_term(dB, kernel, stage, B_SIDE, chunk, (for_B[0] * dt[0], for_B[1] * dt[1]))
        for_B, for_C = decays.with_state(B_SIDE, own), decays.with_state(C_SIDE, own)  # no register could keep for_B
        store_row_sums(opaque(sums.v + 4 * CHUNK * own), upper * for_B[0], lower * for_B[1])
        upper, lower = _add_state_term(dC, kernel, stage, C_SIDE, chunk, for_C)
        store_row_sums(opaque(sums.r + 4 * CHUNK * own), upper * for_C[0], lower * for_C[1])
        pipelines.inputs.release(position)
    unit, stage = _divide_by_unit(W, kernel, warpgroups=2), pipelines.inputs.acquire(task.head_tiles)
    store_weights(kernel, W, stage, crossing_panel(opaque(chunk), warp))
    fence_for_async_readers()
    pipelines.weights.commit(0)
    pipelines.weights.wait(0)
    _finish_gradient(dC, kernel, job, task, C_SIDE, opaque(chunk), unit)
    _finish_gradient(dB, kernel, job, task, B_SIDE, opaque(chunk), unit)


@device
def _divide_by_unit(W: Floats, kernel: GradBC, warpgroups: int) -> float:
    if not kernel.is_float16:
        return 1.0
    unit = unit_of(W, barrier=warpgroups, warpgroups=warpgroups)
    scale(W, inverse_of(unit))
    return unit


@device
def _add_state_term(
    gradient: Floats, kernel: GradBC, stage: int, side: int, chunk: int, weights: FloatPair
) -> FloatPair:
    """Adds g S or x E, with a weight for each row. Returns this thread's share of each row's dot with its C or B."""
    inputs, products, bc = inputs_at(kernel, stage, side), floats(HALF_VALUES), words(HALF_PAIRS)
    upper, lower = 0.0, 0.0
    for half in unrolled(kernel.width // HALF):
        load_half(bc, bc_at(kernel, side, chunk), half)
        start_shared_product(products, inputs.values.tile(chunk), inputs.state.half(half), TILE, accumulate=False)
        finish(products)
        for pair in unrolled(len(bc)):
            i, at = pair & 1, half * len(products) + 2 * pair
            low, high = unpack(kernel.element, bc[pair])
            dotted = cuda.fma(products[2 * pair], low, cuda.fma(products[2 * pair + 1], high, lower if i else upper))
            upper, lower = (upper, dotted) if i else (dotted, lower)
            for e in range(2):
                gradient[at + e] = cuda.fma(products[2 * pair + e], weights[i], gradient[at + e])
        pin(gradient)
    return upper, lower


@device
def _dot_states(shares: int, kernel: GradBC, stage: int) -> None:
    """<S, E>. A product's diagonal sums what the four threads of a row hold, with nothing to unpack."""
    S, E = inputs_at(kernel, stage, C_SIDE).state, inputs_at(kernel, stage, B_SIDE).state
    thread = opaque(cuda.threadIdx.x) % WARPGROUP
    upper = lower = 0.0, 0.0, 0.0, 0.0
    for k in unrolled(4 * kernel.dstate_tiles):
        offset = 16 * (k * WARPGROUP + thread)
        a, b = shared_quad(S.address + offset), shared_quad(E.address + offset)
        upper = mma_16x8x16(kernel.element, a, (b[0], b[2]), upper)
        lower = mma_16x8x16(kernel.element, a, (b[1], b[3]), lower)
    if holds_diagonal():
        set_shared_float(shares + (thread & -4), cuda.selp(thread & 4, upper[1] + lower[3], upper[0] + lower[2]))


@device
def _finish_gradient(
    gradient: Floats, kernel: GradBC, job: GradBCJob, task: Task, side: int, chunk: int, crossing_unit: float
) -> None:
    """Adds W B or W^T C, and stores it."""
    products, stage = floats(HALF_VALUES), pipelines_of(kernel).inputs.stage(task.head_tiles)
    for step in range(opaque(1 + (side ^ chunk))):  # the second chunk's dC and the first's dB cross the middle too
        W, bc = weights_at(kernel, stage, chunk | step, chunk & ~step), bc_at(kernel, 1 - side, chunk ^ step)
        unit = (crossing_unit if step else shared_float(unit_at(kernel))) if kernel.is_float16 else 1.0
        for half in unrolled(kernel.width // HALF):
            if side == C_SIDE:
                start_shared_product(products, W, bc.half(half), CHUNK, accumulate=False)
            else:
                start_shared_product(products, W.transposed(), bc.half(half), CHUNK, accumulate=False)
            finish(products)
            for i in range(len(products)):
                at = half * len(products) + i
                gradient[at] = cuda.fma(products[i], unit, gradient[at])
            pin(gradient)
    target = gradient_of(job, task, job.sides[side], chunk * CHUNK).from_column(task.part * kernel.width)
    store_through(inputs_at(kernel, chunk, side).state, target, gradient)
