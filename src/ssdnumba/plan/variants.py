"""Lists the kernels that calls of given sizes may need, so that they can be compiled ahead."""

import itertools
from dataclasses import replace

from ssdnumba.dtypes import DType
from ssdnumba.kernels.hopper.config import MAX_PAIRED_DSTATE, KeyGradients, Sweep
from ssdnumba.kernels.portable.config import PortableKeyGradients, PortableSweep
from ssdnumba.kernels.variants import (
    AddRows,
    Combine,
    Cumsum,
    Decode,
    JoinSlices,
    Repack,
    StepGradients,
    SumLogDecays,
    Ungate,
)
from ssdnumba.plan.backend import HOPPER, against_hopper
from ssdnumba.runtime.language import ELEMENTS, F32, Kernel
from ssdnumba.tiles.sizes import TILE, round_up


def variants_for(
    dtype: DType, headdim: int, dstate: int, capability: tuple[int, int], chunked: bool = False, backward: bool = False
) -> list[Kernel]:
    """For any batch, length, head count, layout and options. `chunked` adds those of `ssd_chunked`."""
    element = ELEMENTS[dtype]
    found: list[Kernel] = [PortableSweep(element), PortableSweep(F32), Repack(element, element), Cumsum()]
    found += [SumLogDecays(), AddRows(), JoinSlices()]
    found += [Decode(state, vectors, capability >= HOPPER) for state in (element, F32) for vectors in (False, True)]
    if against_hopper(dtype, headdim, dstate, capability) is None:
        found.append(Combine())
        strip_counts = (1, 2) if dstate <= MAX_PAIRED_DSTATE else (1,)
        found += [
            Sweep(element, round_up(dstate, TILE), strips, saves_states=True, makes_output=False)
            for strips in strip_counts
        ]
        for strips, time_fastest, gated in itertools.product(strip_counts, (False, True), (False, True)):
            found.append(Sweep(element, round_up(dstate, TILE), strips, time_fastest, False, gated))
            if chunked and time_fastest:
                found.append(Sweep(element, round_up(dstate, TILE), strips, True, True, gated))
    if backward:
        found += [Ungate(), StepGradients()]
        for tiles in (element, F32):
            found += [PortableSweep(tiles, reverse=True), PortableKeyGradients(tiles)]
    if backward and Combine() in found:
        found.append(KeyGradients(element, min(MAX_PAIRED_DSTATE, round_up(dstate, TILE))))
        for strips in strip_counts:
            sweep = Sweep(element, round_up(dstate, TILE), strips, saves_states=True)
            for reverse, makes_output in itertools.product((False, True), repeat=2):
                found.append(replace(sweep, reverse=reverse, makes_output=makes_output))
    return list(dict.fromkeys(found))
