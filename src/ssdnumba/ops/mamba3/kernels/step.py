"""One token. The time is that of moving `ssm` in and out, so a thread asks for its part first.

Each thread makes the k and q of its own columns, which is quicker than waiting for them from another.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import cos, exp2, opaque, sin
from ssdnumba.dsl.ptx.memory import FloatPair, prefetch
from ssdnumba.dsl.ptx.registers import Floats, floats, part_of
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, silu
from ssdnumba.dsl.tiles.elements import load_or_zero, store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.rotations import TURN, load_pair, store_pair, turned, wrapped
from ssdnumba.dsl.tiles.sequences import NO_ROW, likely_row, pool_row
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.dsl.tiles.vectors import fetch_vector, store_values, value_of
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.mamba3.kernels.config import Step, StepArguments
from ssdnumba.ops.mamba3.kernels.terms import load_at, load_bias, on_circle, plus, rate_of, vector_of, weights_of

ROWS, COLUMNS = Step.rows, Step.columns
VALUES, ANGLES = Count(ROWS.count * COLUMNS.count), Count(COLUMNS.count // 2)


class Columns(NamedTuple):
    """A thread's."""

    angles: Floats
    k: Floats
    q: Floats
    last_k: Floats


def mamba3_step(kernel: Step, args: StepArguments) -> None:
    inputs, dims, state = args.inputs, args.dims, args.state
    batch, head, lanes = cuda.blockIdx.x // dims.nheads, cuda.blockIdx.x % dims.nheads, 1 << args.lane_bits
    place, mine, ours = (
        cuda.threadIdx.x & (lanes - 1),
        cuda.laneid % ROWS.count,
        (cuda.threadIdx.x >> args.lane_bits) * ROWS.count,
    )
    if kernel.starts_early:
        let_next_kernel_start()
        likely = _rows_of(args, likely_row(args.indices, batch, args.pool), head, ours)
        if likely.holds(mine, (place - mine) * COLUMNS.count):
            prefetch(likely.at(mine, (place - mine) * COLUMNS.count))
        wait_for_earlier_kernels()
    row = pool_row(args.indices, batch, args.pool)
    if row == NO_ROW:
        for channel in range(cuda.threadIdx.x, dims.headdim, cuda.blockDim.x):
            store_element(args.y.at(batch, head, channel, 0), args.y.dtype, True, 0.0)
        return

    raw, sums, at_a_time = floats(VALUES), floats(ROWS), (cuda.blockDim.x >> args.lane_bits) * ROWS.count
    columns = Columns(floats(ANGLES), floats(COLUMNS), floats(COLUMNS), floats(COLUMNS))
    for first in range(0, dims.headdim, at_a_time):  # both loops usually run once
        channel = first + ours + mine
        is_real, x, z, skip = channel < dims.headdim, 0.0, 0.0, 0.0
        clear(sums)
        for start in range(0, dims.dstate, lanes * COLUMNS.count):
            column = start + opaque(place) * COLUMNS.count  # hoisted addresses would spill
            batch, head, row = opaque(batch), opaque(head), opaque(row)
            ssm = _rows_of(args, row, head, first + ours)
            _fetch_rows(raw, kernel, ssm, column)
            dt, trap = load_or_zero(inputs.dt, batch, head, True), load_or_zero(inputs.trap, batch, head, True)
            x, last_x = load_at(inputs.x, batch, head, channel, is_real), load_at(state.x, row, head, channel, is_real)
            z, skip = load_at(args.z, batch, head, channel, is_real), load_or_zero(args.D, head, channel, is_real)
            log_decay = load_or_zero(args.log_decay, batch, head, True)
            _make_columns(columns, args, batch, row, head, column // 2, dt)
            (own, earlier), decay = weights_of(dt, trap), exp2(log_decay * LOG2E)
            for i in unrolled(ROWS.count):
                owner = cuda.laneid - mine + i
                weights = cuda.shfl_sync(ALL_LANES, own * x, owner), cuda.shfl_sync(ALL_LANES, earlier * last_x, owner)
                sums[i] += _update_row(kernel, ssm, raw, columns, i, column, decay, weights)
            if first + at_a_time >= dims.headdim:
                cuda.syncthreads()  # everyone has read the angles and the last k
                if ours == 0:
                    _store_columns(columns, args, row, head, column // 2)
        y = cuda.fma(skip, x, sum_of_own_row(sums, args.lane_bits)) * (silu(z) if args.z.present() else 1.0)
        store_element(args.y.at(batch, head, channel, 0), args.y.dtype, is_real & (place < ROWS.count), y)
        store_element(state.x.at(row, head, channel, 0), state.x.dtype, is_real & (place < ROWS.count), x)


@device
def _rows_of(args: StepArguments, row: int, head: int, first: int) -> Matrix:
    ssm, channels = args.state.ssm, 0 if row == NO_ROW else args.dims.headdim - first
    return Matrix(ssm.at(row, head, first, 0), ssm.dtype, ssm.strides[2], ssm.strides[3], channels, args.dims.dstate)


@device
def _fetch_rows(raw: Floats, kernel: Step, ssm: Matrix, column: int) -> None:
    vectors = COLUMNS.count // kernel.vector.count
    for index in unrolled(ROWS.count * vectors):
        i, at = index // vectors, column + index % vectors
        fetch_vector(raw, index, kernel.vector, ssm.at(i, at), ssm.dtype, ssm.holds(i, at))


@device
def _make_columns(
    columns: Columns, args: StepArguments, batch: int, row: int, head: int, first: int, dt: float
) -> None:
    """The angle stays in radians, since a change of unit at every token would make it drift."""
    inputs, dims, group = args.inputs, args.dims, head // args.dims.heads_per_group
    for i in unrolled(ANGLES.count):
        pair, has_angle = first + i, first + i < dims.nangles
        last, given = (
            load_at(args.state.angle, row, head, pair, has_angle),
            load_at(inputs.angles, batch, head, pair, has_angle),
        )
        B = plus(
            load_pair(vector_of(inputs.B, batch, group, dims.dstate), 0, pair),
            load_bias(inputs.B_bias, head, pair, dims.dstate),
        )
        C = plus(
            load_pair(vector_of(inputs.C, batch, group, dims.dstate), 0, pair),
            load_bias(inputs.C_bias, head, pair, dims.dstate),
        )
        columns.last_k[2 * i], columns.last_k[2 * i + 1] = load_pair(
            vector_of(args.state.B, row, head, dims.dstate), 0, pair
        )
        angle = columns.angles[i] = on_circle(cuda.fma(wrapped(dt * rate_of(given)), TURN, last))
        columns.k[2 * i], columns.k[2 * i + 1] = turned(B, (cos(angle), sin(angle)))
        columns.q[2 * i], columns.q[2 * i + 1] = turned(C, (cos(angle), sin(angle)))


@device
def _update_row(
    kernel: Step, ssm: Matrix, raw: Floats, columns: Columns, i: int, column: int, decay: float, weights: FloatPair
) -> float:
    """Returns this thread's share of S q, from the state before it is rounded."""
    values, vector, share = floats(COLUMNS), kernel.vector, 0.0
    vectors = COLUMNS.count // vector.count
    for e in unrolled(COLUMNS.count):
        before = value_of(raw, i * vectors + e // vector.count, e % vector.count, vector, ssm.dtype)
        values[e] = cuda.fma(cuda.fma(weights[1], columns.last_k[e], before), decay, weights[0] * columns.k[e])
        share = cuda.fma(values[e], columns.q[e], share)
    for v in unrolled(vectors):
        store_values(
            ssm.at(i, column + v), vector, ssm.dtype, ssm.holds(i, column + v), part_of(values, vector.values, v)
        )
    return share


@device
def _store_columns(columns: Columns, args: StepArguments, row: int, head: int, first: int) -> None:
    angle, k = args.state.angle, vector_of(args.state.B, row, head, args.dims.dstate)
    for i in unrolled(ANGLES.count):
        store_element(angle.at(row, head, first + i, 0), angle.dtype, first + i < args.dims.nangles, columns.angles[i])
        store_pair(k, 0, first + i, (columns.k[2 * i], columns.k[2 * i + 1]))
