"""Moves a `Vector` between global memory and registers. Fetching and unpacking are apart, so that loads overlap."""

from ssdnumba.dsl.language import F32, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, pack
from ssdnumba.dsl.ptx.memory import (
    global_float_pair_if,
    global_float_pair_of_row_if,
    global_float_quad_if,
    set_global_float_pair_if,
    set_global_float_quad_if,
)
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.elements import load_bits, store_element, to_float, unpack
from ssdnumba.dsl.tiles.quads import set_quad
from ssdnumba.dsl.tiles.tensor import Matrix, Vector


@device
def fetch_vector(raw: Floats, index: int, vector: Vector, address: Pointer, dtype: int, wanted: bool) -> None:
    """Its bits, or zeros, as the `index`th of `raw`."""
    if vector.count == 1:
        raw[index] = float_from_bits(load_bits(address, dtype, wanted))
    elif vector.words == 2 and vector.in_long_rows:
        raw[2 * index], raw[2 * index + 1] = global_float_pair_of_row_if(wanted, address)
    elif vector.words == 2:
        raw[2 * index], raw[2 * index + 1] = global_float_pair_if(wanted, address)
    else:
        set_quad(raw, index, global_float_quad_if(wanted, address))


@device
def value_of(raw: Floats, index: int, element: int, vector: Vector, dtype: int) -> float:
    if vector.count == 1:
        return to_float(bits_of(raw[index]), dtype)
    if vector.element.code == F32.code:
        return raw[index * vector.words + element]
    low, high = unpack(vector.element, bits_of(raw[index * vector.words + (element >> 1)]))
    return high if element & 1 else low


@device
def fetch_block(raw: Floats, vector: Vector, matrix: Matrix, row: int, column: int) -> None:
    """Four columns of the rows from `row` on, in one vector each or one by one. `raw` has four words for each row."""
    vectors = 4 // vector.count
    for index in unrolled(len(raw) // 4 * vectors):
        i, j = row + index // vectors, column + index % vectors
        fetch_vector(raw, index, vector, matrix.at(i, j), matrix.dtype, matrix.holds(i, j))


@device
def block_value(raw: Floats, vector: Vector, row: int, column: int, dtype: int) -> float:
    return value_of(raw, (4 * row + column) // vector.count, column % vector.count, vector, dtype)


@device
def store_values(address: Pointer, vector: Vector, dtype: int, wanted: bool, values: Floats) -> None:
    """Rounds them."""
    if vector.count == 1:
        store_element(address, dtype, wanted, values[0])
    elif vector.words == 2:
        set_global_float_pair_if(wanted, address, (_word(vector, values, 0), _word(vector, values, 1)))
    else:
        first, second = _word(vector, values, 0), _word(vector, values, 1)
        set_global_float_quad_if(wanted, address, (first, second, _word(vector, values, 2), _word(vector, values, 3)))


@device
def _word(vector: Vector, values: Floats, index: int) -> float:
    if vector.element.code == F32.code:
        return values[index]
    return float_from_bits(pack(vector.element, values[2 * index], values[2 * index + 1]))
