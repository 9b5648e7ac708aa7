"""<S, E> in `grad_bc`. A side has one of the two in shared memory, and reads half of the other from L2."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, unrolled, widen
from ssdnumba.dsl.ptx.memory import global_float_quad_if, shared_quad
from ssdnumba.dsl.ptx.mma import mma_16x8x16
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.fragments import fragment_row
from ssdnumba.dsl.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import TILE, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import LINE_BYTES, Tile, swizzled
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.hopper.config import GradBC
from ssdnumba.ops.scan.kernels.intervals import Task
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT


@device
def _state_vector(kernel: GradBC, task: Task) -> tuple[int, int]:
    """This thread's first 16 bytes of a state: the channel, and their number in its row. Each side takes half."""
    index, in_a_row = cuda.threadIdx.x % WARPGROUP, kernel.width // 8
    return task.side * (TILE // 2) + index // in_a_row, index % in_a_row


@device
def their_state_at(kernel: GradBC, job: GradBCJob, task: Task, row: int) -> Pointer:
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
def fetch_their_state(bits: Floats, kernel: GradBC, job: GradBCJob, task: Task, first: Pointer, channels: int) -> None:
    apart, left = kernel.state_rows, channels - _state_vector(kernel, task)[0] if first else 0
    for k in unrolled(kernel.state_quads):
        set_quad(bits, k, global_float_quad_if(k * apart < left, first + 2 * k * apart * job.heads.dstate))


@device
def dot_states(kernel: GradBC, task: Task, own: Tile, theirs: Floats) -> float:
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
