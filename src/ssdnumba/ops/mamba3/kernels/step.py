"""One token. The time is that of moving `ssm` in and out, so L2 is asked for that first.

Meanwhile the block's first threads make k and q, and its last ones each channel's weights. With `ssm` in their
registers they could not have all those loads in flight at once.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import cos, exp2, opaque, sin
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    prefetch,
    set_shared_float_if,
    set_shared_float_pair,
    set_shared_float_quad,
    shared_float,
    shared_float_pair,
    shared_float_quad,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, part_of
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, silu
from ssdnumba.dsl.tiles.elements import load_at, load_or_zero, store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.rotations import TURN, load_pair, store_pair, turned, wrapped
from ssdnumba.dsl.tiles.sequences import NO_ROW, likely_row, pool_row, state_from_channel
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Matrix, vector_of
from ssdnumba.dsl.tiles.vectors import block_value, fetch_block, store_values
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.mamba3.kernels.config import Step, StepArguments
from ssdnumba.ops.mamba3.kernels.terms import load_bias, on_circle, plus, rate_of, weights_of

ROWS, COLUMNS = Step.rows, Step.columns
VALUES = Count(ROWS.count * COLUMNS.count)
K, Q, LAST_K = range(0, Step.channels_offset, Step.vector_bytes)


class Columns(NamedTuple):
    """A thread's."""

    k: FloatQuad
    q: FloatQuad
    last_k: FloatQuad


def mamba3_step(kernel: Step, args: StepArguments) -> None:
    dims = args.dims
    batch, head = cuda.blockIdx.x // dims.nheads, cuda.blockIdx.x % dims.nheads
    lanes = 1 << args.lane_bits
    if kernel.starts_early:
        let_next_kernel_start()
        _prefetch(args, likely_row(args.indices, batch, args.pool), head)
        wait_for_earlier_kernels()
    row = pool_row(args.indices, batch, args.pool)
    if row == NO_ROW:
        for channel in range(cuda.threadIdx.x, dims.headdim, cuda.blockDim.x):
            store_element(args.y.at(batch, head, channel, 0), args.y.dtype, True, 0.0)
        return

    raw, sums = floats(VALUES), floats(ROWS)
    at_a_time = (cuda.blockDim.x >> args.lane_bits) * ROWS.count
    channels = shared_memory() + kernel.channels_offset
    for first in range(0, dims.headdim, at_a_time):  # both loops usually run once
        clear(sums)
        for start in range(0, dims.dstate, lanes * COLUMNS.count):
            batch, head, row = opaque(batch), opaque(head), opaque(row)  # hoisted addresses would spill
            thread = opaque(cuda.threadIdx.x)
            if start or first:
                cuda.syncthreads()  # everyone has read what was shared
            if thread < 2 * lanes:
                _share_pair(args, batch, row, head, start // 2 + thread, first + at_a_time >= dims.headdim)
            if start == 0 and cuda.blockDim.x - 1 - thread < at_a_time:
                _share_channel(kernel, args, batch, row, head, first, cuda.blockDim.x - 1 - thread)
            place, mine, ours = _place_of_thread(args)
            column = start + place * COLUMNS.count
            ssm = _rows_of(args, opaque(row), head, first + ours)
            fetch_block(raw, kernel.vector, ssm, 0, column)
            cuda.syncthreads()
            decay = shared_float(shared_memory() + kernel.decay_offset)
            shared = shared_memory() + 16 * place
            columns = Columns(
                shared_float_quad(shared + K), shared_float_quad(shared + Q), shared_float_quad(shared + LAST_K)
            )
            ssm = _rows_of(args, opaque(row), head, first + ours)
            for i in unrolled(ROWS.count):
                sums[i] += _update_row(
                    kernel, ssm, raw, columns, i, column, decay, shared_float_pair(channels + 16 * (ours + i))
                )
        place, mine, ours = _place_of_thread(args)
        (skipped, gate) = shared_float_pair(channels + 16 * (ours + mine) + 8)
        channel = first + ours + mine
        y = (skipped + sum_of_own_row(sums, args.lane_bits)) * gate
        store_element(
            args.y.at(batch, head, channel, 0), args.y.dtype, (channel < dims.headdim) & (place < ROWS.count), y
        )


@device
def _prefetch(args: StepArguments, row: int, head: int) -> None:
    """Into L2, which stays coherent with the kernel before. The small states are needed first."""
    state, dims, thread = args.state, args.dims, cuda.threadIdx.x
    (place, mine, ours) = _place_of_thread(args)
    if row != NO_ROW and thread < WARP:
        for tensor, width in ((state.angle, dims.nangles), (state.B, dims.dstate), (state.x, dims.headdim)):
            if 8 * thread < width:
                prefetch(tensor.at(row, head, 8 * thread, 0))
    ssm = _rows_of(args, row, head, ours)
    column = (place - mine) * COLUMNS.count
    if ssm.holds(mine, column):
        prefetch(ssm.at(mine, column))


@device
def _place_of_thread(args: StepArguments) -> tuple[int, int, int]:
    """Among the lanes that share its rows; which of those rows it makes y for; and the first of them."""
    thread = opaque(cuda.threadIdx.x)  # kept in registers, these would spill
    return thread & ((1 << args.lane_bits) - 1), thread % ROWS.count, (thread >> args.lane_bits) * ROWS.count


@device
def _rows_of(args: StepArguments, row: int, head: int, first: int) -> Matrix:
    return state_from_channel(args.state.ssm, row, head, first, args.dims.headdim, args.dims.dstate)


@device
def _share_pair(args: StepArguments, batch: int, row: int, head: int, pair: int, moves_on: bool) -> None:
    """Two columns of k, q and the last k. The angle stays in radians: a change of unit at each token would drift."""
    inputs, dstate = args.inputs, args.dims.dstate
    group = head // args.dims.heads_per_group
    angles = args.state.angle
    kept = vector_of(args.state.B, row, head, dstate)
    has_angle = pair < args.dims.nangles
    shared = shared_memory() + 8 * cuda.threadIdx.x
    last, given = load_at(angles, row, head, pair, has_angle), load_at(inputs.angles, batch, head, pair, has_angle)
    B = load_pair(vector_of(inputs.B, batch, group, dstate), 0, pair)
    C = load_pair(vector_of(inputs.C, batch, group, dstate), 0, pair)
    B_bias, C_bias = load_bias(inputs.B_bias, head, pair, dstate), load_bias(inputs.C_bias, head, pair, dstate)
    dt = load_or_zero(inputs.dt, batch, head, True)
    set_shared_float_pair(shared + LAST_K, load_pair(kept, 0, pair))
    angle = on_circle(cuda.fma(wrapped(dt * rate_of(given)), TURN, last))
    k = turned(plus(B, B_bias), (cos(angle), sin(angle)))
    set_shared_float_pair(shared + K, k)
    set_shared_float_pair(shared + Q, turned(plus(C, C_bias), (cos(angle), sin(angle))))
    if moves_on:
        store_element(angles.at(row, head, pair, 0), angles.dtype, has_angle, angle)
        store_pair(kept, 0, pair, k)


@device
def _share_channel(kernel: Step, args: StepArguments, batch: int, row: int, head: int, first: int, index: int) -> None:
    """Its factors of k and of the last k, D x, and the gate."""
    inputs, kept = args.inputs, args.state.x
    channel = first + index
    is_real = first + index < args.dims.headdim
    dt, trap = load_or_zero(inputs.dt, batch, head, True), load_or_zero(inputs.trap, batch, head, True)
    x, last_x = load_at(inputs.x, batch, head, channel, is_real), load_at(kept, row, head, channel, is_real)
    z = load_at(args.z, batch, head, channel, is_real)
    skip = load_or_zero(args.D, head, channel, is_real)
    log_decay = load_or_zero(args.log_decay, batch, head, True)
    (own, earlier) = weights_of(dt, trap)
    gate = cuda.selp(args.z.present(), silu(z), 1.0)
    set_shared_float_quad(
        shared_memory() + kernel.channels_offset + 16 * index, (own * x, earlier * last_x, skip * x, gate)
    )
    set_shared_float_if(index == 0, shared_memory() + kernel.decay_offset, exp2(log_decay * LOG2E))
    store_element(kept.at(row, head, channel, 0), kept.dtype, is_real, x)


@device
def _update_row(
    kernel: Step, ssm: Matrix, raw: Floats, columns: Columns, i: int, column: int, decay: float, weights: FloatPair
) -> float:
    """Returns this thread's share of S q, from the state before it is rounded."""
    values = floats(COLUMNS)
    vector = kernel.vector
    share = 0.0
    vectors = COLUMNS.count // vector.count
    for e in unrolled(COLUMNS.count):
        before = block_value(raw, vector, i, e, ssm.dtype)
        values[e] = cuda.fma(cuda.fma(weights[1], columns.last_k[e], before), decay, weights[0] * columns.k[e])
        share = cuda.fma(values[e], columns.q[e], share)
    for v in unrolled(vectors):
        store_values(
            ssm.at(i, column + v), vector, ssm.dtype, ssm.holds(i, column + v), part_of(values, vector.values, v)
        )
    return share
