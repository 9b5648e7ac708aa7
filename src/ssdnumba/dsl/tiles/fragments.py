"""Matrices spread over the registers of four warps, as the tensor cores lay them out.

Value `4 j + 2 i + e` of a thread is at row `fragment_row() + 8 i` and column
`fragment_column() + 8 j + e`. Rounded to 16 bits, the two values of one `i` and `j` are pair `2 j + i`.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Element, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque, pack
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_float_pair,
    set_global_float_pair,
    set_global_word_if,
    set_shared_float,
    shared_float,
    shared_float_pair,
)
from ssdnumba.dsl.ptx.registers import Floats, Words
from ssdnumba.dsl.tiles.elements import pack_as, set_value_at, unpack, value_at
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.dsl.tiles.warp_sums import sum_lanes

_BATCH = 16  # values that a thread moves together when it must move them one by one


@device
def fragment_row() -> int:
    return ((cuda.threadIdx.x >> 5) & 3) * 16 + ((cuda.threadIdx.x & 31) >> 2)


@device
def fragment_column() -> int:
    return (cuda.threadIdx.x & 3) * 2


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
def load_columns(factors: Floats, vector: int) -> None:
    """A shared float32 vector, at this thread's columns."""
    for j in range(len(factors) // 2):
        factors[2 * j], factors[2 * j + 1] = at_columns(vector, j)


@device
def scale_columns(values: Floats, factors: Floats) -> None:
    for i in range(len(values)):
        values[i] *= factors[(i >> 2) * 2 + (i & 1)]


@device
def round_into(pairs: Words, element: Element, values: Floats) -> None:
    for i in range(len(pairs)):
        pairs[i] = pack(element, values[2 * i], values[2 * i + 1])


@device
def weigh_columns(weighted: Words, pairs: Words, element: Element, factors: Floats) -> None:
    """Scale in float32 and round once."""
    for i in range(len(pairs)):
        low, high = unpack(element, pairs[i])
        weighted[i] = pack(element, low * factors[i & -2], high * factors[i | 1])


@device
def add_scaled_rows(values: Floats, element: Element, pairs: Words, factors: FloatPair) -> None:
    for i in range(len(pairs)):
        low, high = unpack(element, pairs[i])
        factor = factors[1] if i & 1 else factors[0]
        values[2 * i] = cuda.fma(low, factor, values[2 * i])
        values[2 * i + 1] = cuda.fma(high, factor, values[2 * i + 1])


@device
def add_scaled_columns(values: Floats, element: Element, pairs: Words, factors: Floats) -> None:
    for i in range(len(pairs)):
        low, high = unpack(element, pairs[i])
        values[2 * i] = cuda.fma(low, factors[i & -2], values[2 * i])
        values[2 * i + 1] = cuda.fma(high, factors[i | 1], values[2 * i + 1])


@device
def diagonal_of(values: Floats, warp: int) -> FloatPair:
    """A square fragment's diagonal at this thread's two rows, if it holds it. `warp` must be a constant."""
    odd, first = fragment_row() & 1, 8 * warp
    return cuda.selp(odd, values[first + 1], values[first]), cuda.selp(odd, values[first + 7], values[first + 6])


@device
def own_diagonal(values: Floats) -> FloatPair:
    """The same for whichever warp this is. Half of a tile's columns count as two squares, one above the other."""
    (upper, lower), warps = diagonal_of(values, 0), len(values) // 8
    for warp in range(1, warps):
        found, is_ours = diagonal_of(values, warp), warp == (fragment_row() >> 4) & (warps - 1)
        upper, lower = cuda.selp(is_ours, found[0], upper), cuda.selp(is_ours, found[1], lower)
    return upper, lower


@device
def clear_diagonal(values: Floats) -> None:
    for i in unrolled(len(values)):
        values[i] = cuda.selp(
            fragment_row() + 4 * (i & 2) != fragment_column() + 8 * (i >> 2) + (i & 1), values[i], 0.0
        )


@device
def sum_rows(upper: float, lower: float) -> FloatPair:
    """Add up the shares of the four threads that have the same two rows."""
    return sum_lanes(upper, 0, 1), sum_lanes(lower, 0, 1)


@device
def store_row_sums(vector: int, upper: float, lower: float) -> None:
    """From the shares of the four threads that have the same two rows."""
    is_lower = cuda.threadIdx.x & 1
    total = cuda.selp(is_lower, lower, upper) + cuda.shfl_xor_sync(ALL_LANES, cuda.selp(is_lower, upper, lower), 1)
    total = sum_lanes(total, 1, 1)
    if cuda.threadIdx.x & 2 == 0:
        set_shared_float(vector + 4 * fragment_row() + 32 * is_lower, total)


@device
def store_column_sums(vector: int, shares: Floats) -> None:
    """Over this warp's rows, for 32 columns. Each exchange leaves a lane half as many of its 8 `shares`."""
    for step in unrolled(3):
        count, keeps_later = 4 >> step, cuda.threadIdx.x & (16 >> step)
        for i in unrolled(count):
            earlier, later = shares[i], shares[i + count]
            theirs = cuda.shfl_xor_sync(ALL_LANES, cuda.selp(keeps_later, earlier, later), 16 >> step)
            shares[i] = cuda.selp(keeps_later, later, earlier) + theirs
    set_shared_float(vector + 4 * ((cuda.threadIdx.x & 24) + fragment_column() + (fragment_row() & 1)), shares[0])


@device
def dot_rows(first: Floats, second: Floats) -> FloatPair:
    """The dot products of this thread's two rows."""
    upper, lower = 0.0, 0.0
    for j in unrolled(len(first) // 4):
        for e in range(4 * j, 4 * j + 2):
            upper, lower = cuda.fma(first[e], second[e], upper), cuda.fma(first[e + 2], second[e + 2], lower)
    return sum_rows(upper, lower)


@device
def holds_diagonal() -> bool:
    return fragment_row() & 6 == fragment_column()


@device
def sum_of_diagonal(value: float) -> float:
    """Over this warp's threads that hold the diagonal."""
    return sum_lanes(cuda.selp(holds_diagonal(), value, 0.0), 0, 4)


@device
def store_diagonal(vector: int, upper: float, lower: float) -> None:
    """From the threads that hold the diagonal."""
    if holds_diagonal():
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
            columns = matrix.columns - column if row + 8 * i < matrix.rows else 0
            for j in unrolled(len(values) // 4):
                if 8 * j < columns:
                    values[4 * j + 2 * i], values[4 * j + 2 * i + 1] = global_float_pair(start + 32 * j)
    else:
        for first in range(0, opaque(2 * len(values)), 2 * _BATCH):
            _shift_down(values)
            for i in unrolled(_BATCH):
                r, c = row + 4 * (i & 2), first + column + 8 * (i >> 2) + (i & 1)
                values[len(values) - _BATCH + i] = value_at(matrix, r, c)


@device
def store_matrix(matrix: Matrix, values: Floats) -> None:
    """To global memory. It spoils `values`."""
    row, column = fragment_row(), fragment_column()
    if _in_float_pairs(matrix):
        for i in range(2):
            start = matrix.at(row + 8 * i, column)
            columns = matrix.columns - column if row + 8 * i < matrix.rows else 0
            for j in unrolled(len(values) // 4):
                if 8 * j < columns:
                    set_global_float_pair(start + 32 * j, (values[4 * j + 2 * i], values[4 * j + 2 * i + 1]))
    elif matrix.dtype != F32.code and matrix.aligned(matrix.dtype, 2, 4) and matrix.columns & 1 == 0:
        for i in range(2):
            start = matrix.at(row + 8 * i, column)
            columns = matrix.columns - column if row + 8 * i < matrix.rows else 0
            for j in unrolled(len(values) // 4):
                pair = pack_as(values[4 * j + 2 * i], values[4 * j + 2 * i + 1], matrix.dtype)
                set_global_word_if(8 * j < columns, start + 16 * j, pair)
    else:
        for first in range(0, opaque(2 * len(values)), 2 * _BATCH):
            for i in unrolled(_BATCH):
                r, c = row + 4 * (i & 2), first + column + 8 * (i >> 2) + (i & 1)
                set_value_at(matrix, r, c, values[i])
            _shift_down(values)
