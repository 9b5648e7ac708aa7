"""Matrices spread over the registers of four warps, as the tensor cores lay them out.

Value `4 j + 2 i + e` of a thread is at row `fragment_row() + 8 i` and column
`fragment_column() + 8 j + e`. Rounded to 16 bits, the two values of one `i` and `j` are pair `2 j + i`.
"""

from ssdnumba.ptx.arithmetic import fma, opaque, pack
from ssdnumba.ptx.memory import FloatPair, global_float_pair, set_global_float_pair, set_shared_float, shared_float, shared_float_pair
from ssdnumba.ptx.registers import Floats, Words
from ssdnumba.ptx.threads import thread_index
from ssdnumba.runtime.language import F32, Element, device, unrolled
from ssdnumba.tiles.elements import load_element, store_element, unpack
from ssdnumba.tiles.tensor import Matrix

_BATCH = 16  # values that a thread moves together when it must move them one by one


@device
def fragment_row() -> int:
    return ((thread_index() >> 5) & 3) * 16 + ((thread_index() & 31) >> 2)


@device
def fragment_column() -> int:
    return (thread_index() & 3) * 2


@device
def at_rows(vector: int) -> FloatPair:
    """A shared float32 vector, at this thread's two rows."""
    return shared_float(vector + 4 * fragment_row()), shared_float(vector + 4 * fragment_row() + 32)


@device
def at_columns(vector: int, j: int) -> FloatPair:
    return shared_float_pair(vector + 4 * fragment_column() + 32 * j)


@device
def clear(values: Floats) -> None:
    for i in range(len(values)):
        values[i] = 0.0


@device
def scale(values: Floats, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= factor


@device
def scale_rows(values: Floats, factors: FloatPair) -> None:
    for i in range(len(values)):
        values[i] *= factors[1] if i & 2 else factors[0]


@device
def scale_columns(values: Floats, vector: int) -> None:
    for j in range(len(values) // 4):
        left, right = at_columns(vector, j)
        for i in range(2):
            values[4 * j + 2 * i] *= left
            values[4 * j + 2 * i + 1] *= right


@device
def round_into(pairs: Words, element: Element, values: Floats) -> None:
    for i in range(len(pairs)):
        pairs[i] = pack(element, values[2 * i], values[2 * i + 1])


@device
def weigh_columns(pairs: Words, element: Element, vector: int) -> None:
    """Scale in float32 and round once."""
    for j in range(len(pairs) // 2):
        left, right = at_columns(vector, j)
        for i in range(2):
            low, high = unpack(element, pairs[2 * j + i])
            pairs[2 * j + i] = pack(element, low * left, high * right)


@device
def add_scaled_rows(values: Floats, element: Element, pairs: Words, factors: FloatPair) -> None:
    for i in range(len(pairs)):
        low, high = unpack(element, pairs[i])
        factor = factors[1] if i & 1 else factors[0]
        values[2 * i] = fma(low, factor, values[2 * i])
        values[2 * i + 1] = fma(high, factor, values[2 * i + 1])


@device
def add_scaled_columns(values: Floats, element: Element, pairs: Words, vector: int) -> None:
    for j in range(len(pairs) // 2):
        left, right = at_columns(vector, j)
        for i in range(2 * j, 2 * j + 2):
            low, high = unpack(element, pairs[i])
            values[2 * i] = fma(low, left, values[2 * i])
            values[2 * i + 1] = fma(high, right, values[2 * i + 1])


@device
def diagonal_of(values: Floats) -> FloatPair:
    """A square fragment's diagonal at this thread's two rows. Only one thread in four holds it."""
    row = fragment_row()
    upper, lower = 0.0, 0.0
    for warp in range(4):
        first = values[8 * warp + 1] if row & 1 else values[8 * warp]
        second = values[8 * warp + 7] if row & 1 else values[8 * warp + 6]
        upper, lower = (first, second) if row >> 4 == warp else (upper, lower)
    return upper, lower


@device
def store_diagonal(vector: int, upper: float, lower: float) -> None:
    """From the threads that hold the diagonal."""
    if fragment_row() & 6 == fragment_column():
        set_shared_float(vector + 4 * fragment_row(), upper)
        set_shared_float(vector + 4 * fragment_row() + 32, lower)


@device
def _in_float_pairs(matrix: Matrix) -> bool:
    return matrix.aligned(F32.code, 4, 8) and matrix.columns & 1 == 0


@device
def _shift_down(values: Floats) -> None:
    """Lets a loop that is not unrolled reach every register. Unrolled, the rare path would be half the kernel."""
    for i in unrolled(len(values) - _BATCH):
        values[i] = values[i + _BATCH]


@device
def load_matrix(values: Floats, matrix: Matrix) -> None:
    """From global memory, in any float type."""
    row, column = fragment_row(), fragment_column()
    clear(values)
    if _in_float_pairs(matrix):
        for i in range(2):
            start = matrix.at(row + 8 * i, column)
            for j in unrolled(len(values) // 4):
                if matrix.holds(row + 8 * i, column + 8 * j):
                    values[4 * j + 2 * i], values[4 * j + 2 * i + 1] = global_float_pair(start + 32 * j)
    else:
        for first in range(0, opaque(2 * len(values)), 2 * _BATCH):
            _shift_down(values)
            for i in unrolled(_BATCH):
                r, c = row + 4 * (i & 2), first + column + 8 * (i >> 2) + (i & 1)
                values[len(values) - _BATCH + i] = load_element(matrix.at(r, c), matrix.dtype, matrix.holds(r, c))


@device
def store_matrix(matrix: Matrix, values: Floats) -> None:
    """To global memory. It spoils `values`."""
    row, column = fragment_row(), fragment_column()
    if _in_float_pairs(matrix):
        for i in range(2):
            start = matrix.at(row + 8 * i, column)
            for j in unrolled(len(values) // 4):
                if matrix.holds(row + 8 * i, column + 8 * j):
                    set_global_float_pair(start + 32 * j, (values[4 * j + 2 * i], values[4 * j + 2 * i + 1]))
    else:
        for first in range(0, opaque(2 * len(values)), 2 * _BATCH):
            for i in unrolled(_BATCH):
                r, c = row + 4 * (i & 2), first + column + 8 * (i >> 2) + (i & 1)
                store_element(matrix.at(r, c), matrix.dtype, matrix.holds(r, c), values[i])
            _shift_down(values)
