"""Calls that between them make the scan's planners choose every kernel that they can."""

import itertools
from collections.abc import Iterator

from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.plan import JOIN, SSD, SSD_BACKWARD, SSD_CHUNKED, STATE_GRADIENT, STATES, TOTAL_DECAY
from ssdnumba.plan.catalogue import Example, Model, example, misaligned, time_fastest

# Batch and tokens: nothing, one head tile to a block, two, and a sequence long enough for summaries.
_WORKLOADS = (1, 0), (1, 64), (1024, 64), (1, 2**18)


def scan_examples(model: Model) -> Iterator[Example]:
    dtype = model.dtype
    for (batch, seqlen), others in itertools.product(_WORKLOADS, ({}, {"z": dtype}, {"B": FLOAT32})):
        sizes = {
            "batch": batch,
            "seqlen": seqlen,
            "nheads": 2,
            "ngroups": 1,
            "nchunks": 1,
            "chunk": seqlen,
        } | model._asdict()
        forward = example(SSD, sizes, dtype, others)
        yield from (forward, misaligned(forward), time_fastest(forward, "x", "B", "C", "z"))
        yield from (example(operation, sizes, dtype, others) for operation in (STATES, TOTAL_DECAY))
        if model.backward:
            yield example(SSD_BACKWARD, sizes, dtype, others)
            yield example(STATE_GRADIENT, sizes, dtype, {"dy": FLOAT32})
        if model.chunked:
            yield example(SSD_CHUNKED, sizes, dtype, others)
    sizes |= {"segments": 1, "chains": 1, "values": 1}
    yield example(JOIN, sizes, FLOAT32)
    yield from (
        example(operation, sizes, dtype, backend="portable") for operation in (SSD, *[SSD_BACKWARD] * model.backward)
    )
