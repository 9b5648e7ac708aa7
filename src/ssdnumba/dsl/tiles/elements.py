"""Reading and writing single elements, whose type is a constant or is learnt at run time."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import BF16, F16, F32, Element, Long, Pointer, device, widen
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, high_float16, low_float16, pack
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_half_if,
    global_long,
    global_word,
    global_word_if,
    set_global_half_if,
    set_global_word_if,
)
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor


@device
def unpack(element: Element, pair: int) -> FloatPair:
    if element.code == BF16.code:
        return float_from_bits(pair << 16), float_from_bits(pair & -65536)
    return low_float16(pair), high_float16(pair)


@device
def load_bits(address: Pointer, dtype: int, wanted: bool) -> int:
    """An element as stored, or 0."""
    wide = dtype == F32.code
    # Into two registers: a load waits for an earlier one into the same register, even if its predicate is false.
    return global_word_if(wanted & wide, address) | global_half_if(wanted & (not wide), address)


@device
def to_float(bits: int, dtype: int) -> float:
    half, other = low_float16(bits), float_from_bits(bits << (16 if dtype == BF16.code else 0))
    return cuda.selp(dtype == F16.code, half, other)


@device
def pack_as(low: float, high: float, dtype: int) -> int:
    """For a 16-bit dtype."""
    brain, half = pack(BF16, low, high), pack(F16, low, high)
    return half if dtype == F16.code else brain


@device
def rounded_to(element: Element, value: float) -> float:
    return value if element.code == F32.code else to_float(pack_as(value, 0.0, element.code), element.code)


@device
def load_element(address: Pointer, dtype: int, wanted: bool) -> float:
    return to_float(load_bits(address, dtype, wanted), dtype)


@device
def store_element(address: Pointer, dtype: int, wanted: bool, value: float) -> None:
    wide = dtype == F32.code
    set_global_word_if(wanted & wide, address, bits_of(value))
    set_global_half_if(wanted & (not wide), address, pack_as(value, 0.0, dtype))


@device
def load_at(tensor: Tensor, i: int, j: int, k: int, wanted: bool) -> float:
    """Or 0, also from an absent tensor."""
    return load_element(tensor.at(i, j, k, 0), tensor.dtype, wanted & tensor.present())


@device
def load_or_zero(tensor: Tensor, i: int, j: int, wanted: bool) -> float:
    """An element of a small, optional tensor such as D."""
    return load_at(tensor, i, j, 0, wanted)


@device
def value_at(matrix: Matrix, row: int, column: int) -> float:
    return load_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column))


@device
def set_value_at(matrix: Matrix, row: int, column: int, value: float) -> None:
    store_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column), value)


@device
def integer_at(address: Pointer, size: int) -> Long:
    return global_long(address) if size == 8 else widen(global_word(address))


@device
def load_integer(tensor: Tensor, index: int) -> Long:
    return integer_at(tensor.at(index, 0, 0, 0), tensor.dtype)
