"""Keeps sums of gradients inside float16's range.

A loss scale makes the gradients as large as float16 allows, and a sum over tokens or heads is larger
still. So such a tile is rounded in a unit, a power of two, and its products are multiplied by that.
"""

from math import inf

from ssdnumba.dsl.language import F16, device
from ssdnumba.dsl.ptx.arithmetic import bits_of, fabs, float_from_bits, larger, pack
from ssdnumba.dsl.ptx.registers import Floats, Words
from ssdnumba.dsl.ptx.threads import any_thread
from ssdnumba.dsl.tiles.sizes import WARPGROUP

LARGEST_FLOAT16 = 65504.0
UNIT_STEP = 16.0  # a meeting for each step costs less than the maximum over four warps


@device
def unit_of(values: Floats, barrier: int, warpgroups: int) -> float:
    """1 for values that fit as they are. Their warps meet at `barrier`. An infinity stays one in any unit."""
    largest, unit = 0.0, 1.0
    for i in range(len(values)):
        largest = larger(largest, fabs(values[i]))
    while any_thread(barrier, warpgroups * WARPGROUP, (largest > LARGEST_FLOAT16 * unit) & (largest < inf)):
        unit *= UNIT_STEP
    return unit


@device
def round_in_unit(pairs: Words, values: Floats, unit: float) -> None:
    inverse = inverse_of(unit)
    for i in range(len(pairs)):
        pairs[i] = pack(F16, values[2 * i] * inverse, values[2 * i + 1] * inverse)


@device
def inverse_of(unit: float) -> float:
    """Exact, by negating the exponent."""
    return float_from_bits(2 * bits_of(1.0) - bits_of(unit))
