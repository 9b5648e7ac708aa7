"""The gradients of the small initial states, and the torques at the two ends of a sequence."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.block_sums import share_with_block, sum_over_block
from ssdnumba.dsl.tiles.elements import set_value_at, value_at
from ssdnumba.dsl.tiles.rotations import (
    load_pair,
    torque,
)
from ssdnumba.dsl.tiles.sequences import boundary_in_row
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.ops.mamba3.kernels.config import (
    GradStates,
    GradStatesArguments,
)
from ssdnumba.ops.mamba3.kernels.ends import BATCH, Head, head_of_block


def grad_states(kernel: GradStates, args: GradStatesArguments) -> None:
    """The gradients of the final x and k join the last token's, or without a token the initial state's."""
    join_earlier_kernels(kernel)
    ours, dims = head_of_block(args.scan), args.scan.dims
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
    dangle = value_at(ours.vector(args.dfinal.angle, dims.nangles), 0, angle)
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
    set_value_at(ours.vector(args.dinitial.angle, dims.nangles), 0, angle, dangle)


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
    (dfinal, dtokens, dinitial), width = gradients, own.columns
    share = 0.0
    last = ours.last_token(dtokens, ours.head, width if dfinal.present() and dtokens.present() else 0)
    for channel in range(cuda.threadIdx.x, width, kernel.threads):
        given, product = value_at(ours.vector(dfinal, width), 0, channel), 0.0
        set_value_at(last, 0, channel, value_at(last, 0, channel) + given)
        for first in range(0, other.columns if other.rows else 0, BATCH.count):
            for i in unrolled(BATCH.count):
                product = cuda.fma(value_at(dS, channel, first + i), value_at(other, 0, first + i), product)
        set_value_at(ours.vector(dinitial, width), 0, channel, weight * product if ours.has_tokens() else given)
        share = cuda.fma(product, value_at(own, 0, channel), share)
    return share
