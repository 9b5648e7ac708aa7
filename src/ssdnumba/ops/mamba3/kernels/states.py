"""What happens at a sequence's two ends, and the phase from one chunk to the next."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.memory import global_float_if, set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.block_sums import share_with_block, sum_over_block
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.phases import TILE_ANGLES, starts_offset
from ssdnumba.dsl.tiles.rotations import (
    TURN,
    direction_of,
    load_pair,
    store_pair,
    torque,
    turned,
    wrapped,
)
from ssdnumba.dsl.tiles.sequences import Extent, boundary_in_row, chunk_in_row, extent_of
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of, vector_of
from ssdnumba.ops.mamba3.kernels.config import (
    CarryStates,
    CarryStatesArguments,
    GradStates,
    GradStatesArguments,
    Scan,
)
from ssdnumba.ops.mamba3.kernels.terms import load_bias, load_weights, on_circle, phase_size, plus

BATCH = Count(16)  # loads that a thread has in flight


class Head(NamedTuple):
    """Of one sequence."""

    scan: Scan
    sequence: int
    head: int
    extent: Extent

    @device
    def has_tokens(self) -> bool:
        return self.extent.start < self.extent.stop

    @device
    def first_weight(self) -> float:
        """What the first token gives the initial x and k."""
        return load_weights(self.scan.inputs, self.extent.batch, self.extent.start, self.head, self.has_tokens())[1]

    @device
    def last_token(self, tensor: Tensor, head: int, width: int) -> Matrix:
        return tokens_of(tensor, self.extent.batch, self.extent.stop - 1, int(self.has_tokens()), head, width)

    @device
    def vector(self, tensor: Tensor, width: int) -> Matrix:
        return vector_of(tensor, self.sequence, self.head, width)

    @device
    def matrix(self, ssm: Tensor) -> Matrix:
        address, rows = ssm.at(self.sequence, self.head, 0, 0), self.scan.dims.headdim if ssm.present() else 0
        return Matrix(address, ssm.dtype, ssm.strides[2], ssm.strides[3], rows, self.scan.dims.dstate)


@device
def _head_of_block(scan: Scan) -> Head:
    sequence, head = cuda.blockIdx.x // scan.dims.nheads, cuda.blockIdx.x % scan.dims.nheads
    return Head(scan, sequence, head, extent_of(scan.sequences, sequence))


@device
def _load(matrix: Matrix, row: int, column: int) -> float:
    return load_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column))


@device
def _store(matrix: Matrix, row: int, column: int, value: float) -> None:
    store_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column), value)


def carry_states(kernel: CarryStates, args: CarryStatesArguments) -> None:
    join_earlier_kernels(kernel)
    ours, inputs, dims, initial, final = (
        _head_of_block(args.scan),
        args.scan.inputs,
        args.scan.dims,
        args.initial,
        args.final,
    )
    angles = args.scan.phases.tiles * TILE_ANGLES
    last_B = ours.last_token(inputs.B, ours.head // dims.heads_per_group, dims.dstate)
    for pair in range(cuda.threadIdx.x, max(angles, ceil_div(dims.dstate, 2)), kernel.threads):
        k = load_pair(ours.vector(initial.B, dims.dstate), 0, pair)
        biased = plus(load_pair(last_B, 0, pair), load_bias(inputs.B_bias, ours.head, pair, dims.dstate))
        phase = wrapped(_load(ours.vector(initial.angle, dims.nangles), 0, pair) * (1 / TURN))
        if pair < angles:
            phase = _carry_phase(ours, pair, phase)
        _store(ours.vector(final.angle, dims.nangles), 0, pair, on_circle(phase * TURN))
        k = turned(biased, direction_of(phase)) if ours.has_tokens() else k
        store_pair(ours.vector(final.B, dims.dstate), 0, pair, k)
    x = (
        ours.last_token(inputs.x, ours.head, dims.headdim)
        if ours.has_tokens()
        else ours.vector(initial.x, dims.headdim)
    )
    for channel in range(cuda.threadIdx.x, dims.headdim, kernel.threads):
        _store(ours.vector(final.x, dims.headdim), 0, channel, _load(x, 0, channel))
    if args.entering.present():
        _enter(kernel, args, ours)


@device
def _carry_phase(ours: Head, angle: int, phase: float) -> float:
    """Puts each chunk's start in place of its total. Returns the phase at the end."""
    scan, (batch, start, stop, _, _, _), totals = ours.scan, ours.extent, floats(BATCH)
    address = scan.phases.record_at(batch, ours.head, chunk_in_row(scan.sequences, ours.sequence, start))
    address += starts_offset(angle // TILE_ANGLES, phase_size(scan.phases)) + 4 * (angle % TILE_ANGLES)
    chunks, stride = ceil_div(stop - start, CHUNK), scan.phases.records.strides[2]
    for first in range(0, chunks, len(totals)):
        for i in unrolled(len(totals)):
            totals[i] = global_float_if(first + i < chunks, address + (first + i) * stride)
        for i in unrolled(len(totals)):
            if first + i < chunks:  # fixed point would lose a NaN within the chunk
                set_global_float(address + (first + i) * stride, cuda.fma(totals[i], 0.0, phase))
            phase = wrapped(phase + totals[i])
    return phase


@device
def _enter(kernel: CarryStates, args: CarryStatesArguments, ours: Head) -> None:
    """Adds what the first token gives the initial x and k."""
    dims, weight, values = ours.scan.dims, ours.first_weight(), floats(BATCH)
    ssm, x = ours.matrix(args.initial.ssm), ours.vector(args.initial.x, dims.headdim if ours.has_tokens() else 0)
    for column in range(cuda.threadIdx.x, dims.dstate, kernel.threads):
        k = weight * _load(ours.vector(args.initial.B, dims.dstate if ours.has_tokens() else 0), 0, column)
        for first in range(0, dims.headdim, len(values)):
            for i in unrolled(len(values)):
                values[i] = cuda.fma(_load(x, 0, first + i), k, _load(ssm, first + i, column))
            for i in unrolled(len(values)):
                _store(ours.matrix(args.entering), first + i, column, values[i])


def grad_states(kernel: GradStates, args: GradStatesArguments) -> None:
    """The gradients of the final x and k join the last token's, or without a token the initial state's."""
    join_earlier_kernels(kernel)
    ours, dims = _head_of_block(args.scan), args.scan.dims
    for angle in range(cuda.threadIdx.x, dims.nangles, kernel.threads):
        _find_torques(args, ours, angle)
    dS, weight = ours.matrix(args.dentering), ours.first_weight()
    by_column = Matrix(dS.address, dS.dtype, dS.column_stride, dS.row_stride, dS.columns, dS.rows)
    k, x = ours.vector(args.initial.B, dims.dstate), ours.vector(args.initial.x, dims.headdim)
    _grad_vector(kernel, ours, by_column, x, k, weight, (args.dfinal.B, args.dk, args.dinitial.B))
    share_with_block(_grad_vector(kernel, ours, dS, k, x, weight, (args.dfinal.x, args.dx, args.dinitial.x)), 0)
    cuda.syncthreads()
    total = sum_over_block(0)
    if cuda.threadIdx.x == 0 and args.dfirst_weight.present():
        set_global_float(args.dfirst_weight.at(ours.sequence, ours.head, 0, 0), total)


@device
def _find_torques(args: GradStatesArguments, ours: Head, angle: int) -> None:
    """Turning everything changes no y, so only the final states feel it."""
    dims, torques, (batch, start, stop, _, _, _) = ours.scan.dims, args.torques, ours.extent
    dangle = _load(ours.vector(args.dfinal.angle, dims.nangles), 0, angle)
    if ours.has_tokens():
        k, dk = ours.vector(args.final.B, dims.dstate), ours.vector(args.dfinal.B, dims.dstate)
        leaving = _torque_on_columns(ours.matrix(args.final.ssm), ours.matrix(args.dfinal.ssm), angle)
        leaving += torque(load_pair(k, 0, angle), load_pair(dk, 0, angle))
        entering = _torque_on_columns(ours.matrix(args.entering), ours.matrix(args.dentering), angle)
        first = boundary_in_row(ours.scan.sequences, ours.sequence, start, torques.length)
        last = first + ceil_div(stop - start, torques.length)
        set_global_float(torques.at_boundaries.at(batch, first, ours.head, angle), entering)
        set_global_float(torques.at_boundaries.at(batch, last, ours.head, angle), leaving)
        set_global_float(torques.whole.at(ours.sequence, ours.head, angle, 0), dangle + leaving)
        dangle += leaving - entering
    _store(ours.vector(args.dinitial.angle, dims.nangles), 0, angle, dangle)


@device
def _torque_on_columns(values: Matrix, gradient: Matrix, pair: int) -> float:
    total = 0.0
    for first in range(0, min(values.rows, gradient.rows), BATCH.count // 2):
        for i in unrolled(BATCH.count // 2):
            total += torque(load_pair(values, first + i, pair), load_pair(gradient, first + i, pair))
    return total


@device
def _grad_vector(
    kernel: GradStates,
    ours: Head,
    dS: Matrix,
    other: Matrix,
    own: Matrix,
    weight: float,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> float:
    """For x or k, with its channels as the rows of `dS`. Returns this thread's share of the weight's gradient.

    `gradients` are those of the final state, the tokens and the initial state.
    """
    (dfinal, dtokens, dinitial), width, share = gradients, own.columns, 0.0
    last = ours.last_token(dtokens, ours.head, width if dfinal.present() and dtokens.present() else 0)
    for channel in range(cuda.threadIdx.x, width, kernel.threads):
        given, product = _load(ours.vector(dfinal, width), 0, channel), 0.0
        _store(last, 0, channel, _load(last, 0, channel) + given)
        for first in range(0, other.columns if other.rows else 0, BATCH.count):
            for i in unrolled(BATCH.count):
                product = cuda.fma(_load(dS, channel, first + i), _load(other, 0, first + i), product)
        _store(ours.vector(dinitial, width), 0, channel, weight * product if ours.has_tokens() else given)
        share = cuda.fma(product, _load(own, 0, channel), share)
    return share
