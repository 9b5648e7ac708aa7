"""The tokens that a row's buffer still holds when the step in one launch meets it.

That happens once, when a batch has shrunk, so this code is small rather than fast. The host cannot do it instead:
it does not see which graphs were replayed.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2
from ssdnumba.dsl.ptx.memory import global_float, global_word, global_word_if
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.tiles.activations import LOG2E
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.sequences import clamped
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.decode.kernels.config import LayerStep, Stored
from ssdnumba.ops.decode.spec import CAPACITY


class Corner(NamedTuple):
    """Where a thread's rows of the state begin."""

    row: int
    head: int
    group: int
    channel: int


@device
def count_leftovers(stored: Stored, row: int, head: int, wanted: bool) -> int:
    return global_word_if(wanted, stored.header.at(row, head, 0, 0))


@device
def fold_leftovers(
    kernel: LayerStep, stored: Stored, state: Matrix, corner: Corner, column: int, count: int, A: float
) -> None:
    """Into this thread's own values of the state, in memory."""
    (row, head, group, channel), values = corner, floats(kernel.width)
    code = kernel.element.code
    ring_start = clamped(global_word(stored.header.at(row, head, 0, 2)), CAPACITY + stored.max_tokens - 1)
    for i in range(min(state.rows, kernel.rows) if column < state.columns else 0):
        for j in unrolled(len(values)):
            values[j] = load_element(state.at(i, column + j), state.dtype, wanted=True)
        for slot in range(min(count, CAPACITY)):
            dt = global_float(stored.dt.at(row, head, 0, slot))
            decay = exp2(dt * A * LOG2E)
            weight = dt * load_element(stored.x.at(row, head, slot, channel + i), code, wanted=True)
            B = stored.B.at(row, group, stored.in_ring(ring_start + slot), column)
            for j in unrolled(len(values)):
                added = weight * load_element(B + j * kernel.element.size, code, wanted=True)
                values[j] = cuda.fma(values[j], decay, added)
        for j in unrolled(len(values)):
            store_element(state.at(i, column + j), state.dtype, wanted=True, value=values[j])
