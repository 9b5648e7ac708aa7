"""Sums across the lanes of a warp."""

from ssdnumba.ptx.registers import Floats
from ssdnumba.ptx.threads import from_lane, from_lane_xor, lane_index
from ssdnumba.runtime.language import Real, device


@device
def running_sums(values: Floats, steps: int) -> Real:
    """Inclusive sums, in place, over each run of 2**steps lanes. Returns the run's total.

    A lane holds consecutive values, in float32 or float64.
    """
    last, lane, mask = len(values) - 1, lane_index(), (1 << steps) - 1
    for i in range(last):
        values[i + 1] += values[i]
    through = values[last]
    for step in range(steps):
        below = from_lane(through, lane - (1 << step))
        if lane & mask >= 1 << step:
            through += below
    before = from_lane(through, lane - 1)  # not `through` minus our own, which an infinity would spoil
    if lane & mask:
        for i in range(last):
            values[i] += before
    values[last] = through
    return from_lane(through, lane | mask)


@device
def sum_lanes(value: float, first_step: int, last_step: int) -> float:
    """The sum over the lanes that differ only in bits `first_step` to `last_step`, in all of them."""
    for step in range(first_step, last_step + 1):
        value += from_lane_xor(value, 1 << step)
    return value
