"""A step's update of the state. Some lanes of a warp share eight rows, and each has one row's scalars."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import F32, Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, pack
from ssdnumba.dsl.ptx.memory import (
    global_float_quad_if,
    prefetch,
    set_global_quad,
)
from ssdnumba.dsl.ptx.registers import Floats, words
from ssdnumba.dsl.tiles.elements import load_bits, store_element, to_float, unpack
from ssdnumba.dsl.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.dsl.tiles.sequences import likely_row, state_from_channel
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.decode.kernels.config import Decode, States

ROWS, ROW_WORDS = Count(Decode.rows), Count(4 * Decode.rows)


@device
def rows_of_thread(kernel: Decode, states: States, row: int, head: int, first: int) -> Matrix:
    return state_from_channel(states.tensor.typed(kernel.state), row, head, first, states.headdim, states.dstate)


@device
def prefetch_rows(kernel: Decode, states: States, batch: int, head: int, first: int, place: int) -> None:
    """Into L2, which stays coherent with the kernel before."""
    rows = rows_of_thread(kernel, states, likely_row(states.indices, batch, states.pool), head, first)
    mine = cuda.laneid % kernel.rows
    column = (place - mine) * kernel.width.count
    if rows.holds(mine, column):
        prefetch(rows.at(mine, column))


@device
def fetch_rows(raw: Floats, kernel: Decode, state: Matrix, column: int) -> None:
    """Its bits, whatever its dtype."""
    for i in unrolled(kernel.rows):
        address, wanted = state.at(i, column), state.holds(i, column)
        if kernel.vectors:
            set_quad(raw, i, global_float_quad_if(wanted, address))
        else:
            raw[4 * i] = float_from_bits(load_bits(address, state.dtype, wanted))


@device
def update_row(
    kernel: Decode, state: Matrix, raw: Floats, B: Floats, C: Floats, row: int, column: int, decay: float, weight: float
) -> float:
    """Returns this thread's share of S C, from the state before it is rounded."""
    if not state.holds(row, column):
        return 0.0
    if not kernel.vectors:
        value = cuda.fma(to_float(bits_of(raw[4 * row]), state.dtype), decay, weight * B[0])
        store_element(state.at(row, column), state.dtype, wanted=True, value=value)
        return value * C[0]
    quad, share = words(QUAD), 0.0
    for i in unrolled(len(quad)):
        if kernel.state.code == F32.code:
            value = cuda.fma(raw[4 * row + i], decay, weight * B[i])
            quad[i], share = bits_of(value), cuda.fma(value, C[i], share)
        else:
            low, high = unpack(kernel.state, bits_of(raw[4 * row + i]))
            low, high = cuda.fma(low, decay, weight * B[2 * i]), cuda.fma(high, decay, weight * B[2 * i + 1])
            quad[i], share = pack(kernel.state, low, high), cuda.fma(low, C[2 * i], cuda.fma(high, C[2 * i + 1], share))
    set_global_quad(state.at(row, column), quad_of(quad, 0))
    return share
