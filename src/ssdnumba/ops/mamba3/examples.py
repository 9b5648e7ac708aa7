"""Calls that between them make Mamba-3's planners choose every kernel that they can."""

import itertools
from collections.abc import Iterator

from ssdnumba.dtypes import FLOAT32, INT32, DType
from ssdnumba.ops.mamba3.plan import MAMBA3, MAMBA3_BACKWARD, MAMBA3_STEP
from ssdnumba.plan.catalogue import Example, Model, example, misaligned


def mamba3_examples(model: Model) -> Iterator[Example]:
    if not model.mamba3:
        return
    sizes = model._asdict() | {"batch": 1, "nseqs+1": 1000, "ngroups": 1}
    operations = MAMBA3, *[MAMBA3_BACKWARD] * model.backward
    others: list[dict[str, DType]] = [{}, {"z": model.dtype}, {"B": FLOAT32, "angles": FLOAT32}, {"cu_seqlens": INT32}]
    # With one head the angles count as shared.
    for seqlen, nheads, nangles in itertools.product((0, 64, 2**18), (1, 2), (0, model.dstate // 2)):
        sizes |= {"seqlen": seqlen, "nheads": nheads, "nangles": nangles}
        for operation, dtypes, backend in itertools.product(operations, others, (None, "portable")):
            yield example(operation, sizes, model.dtype, dtypes, backend=backend)
    for state in (model.dtype, FLOAT32):
        yield from (step := example(MAMBA3_STEP, sizes, model.dtype, {"state_ssm": state}), misaligned(step))
