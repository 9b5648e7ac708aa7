"""Sums across the lanes of a warp."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Real, device, unrolled
from ssdnumba.dsl.ptx.registers import Floats


@device
def running_sums(values: Floats, bits: int) -> Real:
    """Inclusive sums, in place, over each run of 2**bits lanes. Returns the run's total.

    A lane holds consecutive values, in float32 or float64.
    """
    last, lane, mask = len(values) - 1, cuda.laneid, (1 << bits) - 1
    for i in range(last):
        values[i + 1] += values[i]
    through = values[last]
    for bit in range(bits):
        below = cuda.shfl_up_sync(ALL_LANES, through, 1 << bit)
        if lane & mask >= 1 << bit:
            through += below
    before = cuda.shfl_up_sync(ALL_LANES, through, 1)  # not `through` minus our own, which an infinity would spoil
    if lane & mask:
        for i in range(last):
            values[i] += before
    values[last] = through
    return cuda.shfl_sync(ALL_LANES, through, lane | mask)


@device
def sum_lanes(value: Real, first_bit: int, last_bit: int) -> Real:
    """The sum over the lanes that differ only in bits `first_bit` to `last_bit`, in all of them."""
    for bit in range(first_bit, last_bit + 1):
        value += cuda.shfl_xor_sync(ALL_LANES, value, 1 << bit)
    return value


@device
def sum_of_own_row(sums: Floats, lane_bits: int) -> float:
    """Across the lanes that share the rows. At each step a lane keeps half of its rows and gives the rest away."""
    for k in unrolled(5):
        half = len(sums) >> (k + 1)
        for i in unrolled(len(sums) // 2):
            if i < half:
                upper = cuda.laneid & half
                kept, given = cuda.selp(upper, sums[i + half], sums[i]), cuda.selp(upper, sums[i], sums[i + half])
                sums[i] = kept + cuda.shfl_xor_sync(ALL_LANES, given, half)
        if half == 0 and k < lane_bits:
            sums[0] += cuda.shfl_xor_sync(ALL_LANES, sums[0], 1 << k)
    return sums[0]
