"""Turns pairs of neighbouring columns by Mamba-3's phases."""

import math

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import BF16, F32, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, cos, float_from_bits, pack, sin
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    global_float_pair_if,
    global_float_quad_if,
    set_global_float_pair,
    set_global_float_quad,
)
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.elements import set_value_at, unpack, value_at
from ssdnumba.dsl.tiles.phases import RUN, run_offset
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor

TURN = 2 * math.pi
_ROUNDER = 1.5 * 2**23  # float32 has no fractions at this size
_SIXTEEN_BITS = 1.5 * 2**7  # and 16 bits of them at this one


@device
def wrapped(phase: float) -> float:
    """Into [-1/2, 1/2]. The instruction that rounds would queue with the sines."""
    return phase - ((phase + _ROUNDER) - _ROUNDER)


@device
def to_fixed_point(low: float, high: float) -> int:
    """Two wrapped phases in one word."""
    return bits_of(low + _SIXTEEN_BITS) & 0xFFFF | bits_of(high + _SIXTEEN_BITS) << 16


@device
def from_fixed_point(word: int, is_high: int) -> float:
    """In [1, 2), since a whole turn changes nothing."""
    return float_from_bits((word >> 9 if is_high else word << 7) & 0x7FFF80 | 0x3F800000)


@device
def direction_of(phase: float) -> FloatPair:
    return cos(phase * TURN), sin(phase * TURN)


@device
def turned(pair: FloatPair, direction: FloatPair) -> FloatPair:
    (first, second), (cosine, sine) = pair, direction
    return cuda.fma(first, cosine, -second * sine), cuda.fma(second, cosine, first * sine)


@device
def turned_back(pair: FloatPair, direction: FloatPair) -> FloatPair:
    return turned(pair, (direction[0], -direction[1]))


@device
def torque(pair: FloatPair, gradient: FloatPair) -> float:
    """The gradient of turning the pair, in radians."""
    return cuda.fma(pair[0], gradient[1], -pair[1] * gradient[0])


@device
def load_pair(matrix: Matrix, row: int, pair: int) -> FloatPair:
    return value_at(matrix, row, 2 * pair), value_at(matrix, row, 2 * pair + 1)


@device
def store_pair(matrix: Matrix, row: int, pair: int, values: FloatPair) -> None:
    set_value_at(matrix, row, 2 * pair, values[0])
    set_value_at(matrix, row, 2 * pair + 1, values[1])


@device
def store_torques(torques: Tensor, tile: Pointer, token: int, values: FloatQuad) -> None:
    """Of one run, with the lane as the angle. A chunk's tile of them lies as its phases do, in bfloat16 or float32."""
    if torques.dtype == F32.code:
        set_global_float_quad(tile + run_offset(token, cuda.laneid, F32.size), values)
    else:
        first, second = pack(BF16, values[0], values[1]), pack(BF16, values[2], values[3])
        set_global_float_pair(
            tile + run_offset(token, cuda.laneid, BF16.size), (float_from_bits(first), float_from_bits(second))
        )


@device
def add_torques(totals: Floats, torques: Tensor, tile: Pointer, first: int, tokens: int) -> None:
    """Those of the runs from `first` on, as far as there are `tokens`."""
    if torques.dtype == F32.code:
        address = tile + run_offset(first, cuda.laneid, F32.size)
        for run in unrolled(len(totals) // RUN.count):
            values = global_float_quad_if(run * RUN.count < tokens, address + run_offset(run * RUN.count, 0, F32.size))
            for i in unrolled(RUN.count):
                totals[run * RUN.count + i] += values[i]
    else:
        address = tile + run_offset(first, cuda.laneid, BF16.size)
        for run in unrolled(len(totals) // RUN.count):
            pairs = global_float_pair_if(run * RUN.count < tokens, address + run_offset(run * RUN.count, 0, BF16.size))
            for i in unrolled(RUN.count):
                totals[run * RUN.count + i] += unpack(BF16, bits_of(pairs[i >> 1]))[i & 1]
