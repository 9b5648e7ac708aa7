"""Calls that between them make the scan's planners choose every kernel that they can."""

import itertools
from collections.abc import Iterator

from ssdnumba.dtypes import FLOAT32, INT32
from ssdnumba.ops.scan.plan import (
    JOIN,
    SSD,
    SSD_BACKWARD,
    SSD_CHUNKED,
    STATE_GRADIENT,
    STATES,
    TOTAL_DECAY,
)
from ssdnumba.plan.catalogue import CHECKPOINTS, Example, Model, example, misaligned, time_fastest

# Batch and tokens: nothing, too little to fill the GPU, and a sequence long enough for summaries.
_WORKLOADS = (1, 0), (1, 64), (1, 2**18)
_HEADS = 8  # their head tiles can be paired, whether or not they are cut across heads


def scan_examples(model: Model) -> Iterator[Example]:
    dtype = model.dtype
    for (batch, seqlen), others in itertools.product(_WORKLOADS, ({}, {"z": dtype}, {"B": FLOAT32})):
        sizes = {"batch": batch, "seqlen": seqlen, "nheads": _HEADS, "ngroups": 1, "nchunks": 1, "chunk": seqlen}
        sizes |= model._asdict() | {"nseqs": batch}
        forward = example(SSD, sizes, dtype, others)
        yield from (forward, misaligned(forward), time_fastest(forward, "x", "B", "C", "z"))
        yield from (example(operation, sizes, dtype, others) for operation in (STATES, TOTAL_DECAY))
        if model.backward and SSD.saving:
            yield from (example(operation, sizes, dtype, others) for operation in (SSD.saving, SSD_BACKWARD))
            yield example(STATE_GRADIENT, sizes, dtype, {"dy": FLOAT32})
        yield example(SSD, sizes, dtype, others | CHECKPOINTS)
        if model.chunked:
            yield example(SSD_CHUNKED, sizes, dtype, others)
    sizes |= {"seqlen": 64, "segments": 1, "chains": 1, "values": 1}
    yield example(SSD, sizes | {"nseqs+1": 1000}, dtype, {"cu_seqlens": INT32})
    for operation in (SSD, *[SSD_BACKWARD] * model.backward):
        yield from (marked := example(operation, sizes, dtype, {"seq_idx": INT32}), misaligned(marked))
    yield example(JOIN, sizes, FLOAT32)
    # A prime number of sequences divides among no blocks, so states are handed on.
    for operation, batch in itertools.product((SSD, *[SSD_BACKWARD] * model.backward), (1, 1021)):
        yield example(operation, sizes | {"batch": batch, "nseqs": batch}, dtype, backend="portable")
