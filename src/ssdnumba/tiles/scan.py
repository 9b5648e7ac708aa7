"""Sums across the lanes of a warp."""

from ssdnumba.ptx.registers import Floats
from ssdnumba.ptx.threads import double_from_lane, from_lane_xor, lane_index
from ssdnumba.runtime.language import Double, device


@device
def running_sums(values: Floats, steps: int) -> Double:
    """Inclusive sums, in place, over each run of 2**steps lanes. Returns the run's total.

    A lane holds consecutive values. They are float64, so that a difference of two sums keeps
    float32's accuracy however large the sums are.
    """
    last, lane, mask = len(values) - 1, lane_index(), (1 << steps) - 1
    for i in range(last):
        values[i + 1] += values[i]
    through = values[last]
    for step in range(steps):
        below = double_from_lane(through, lane - (1 << step))
        if lane & mask >= 1 << step:
            through += below
    before = double_from_lane(through, lane - 1)  # not `through` minus our own, which an infinity would spoil
    if lane & mask:
        for i in range(last):
            values[i] += before
    values[last] = through
    return double_from_lane(through, lane | mask)


@device
def sum_lanes(value: float, first_step: int, last_step: int) -> float:
    """The sum over the lanes that differ only in bits `first_step` to `last_step`, in all of them."""
    for step in range(first_step, last_step + 1):
        value += from_lane_xor(value, 1 << step)
    return value
