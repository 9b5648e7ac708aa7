"""Calls that between them make Mamba-3's planners choose every kernel that they can."""

import itertools
from collections.abc import Iterator

from ssdnumba.dtypes import FLOAT32, INT32, DType
from ssdnumba.ops.mamba3.plan import MAMBA3, MAMBA3_BACKWARD, MAMBA3_STEP
from ssdnumba.plan.catalogue import Example, Model, example, misaligned


def mamba3_examples(model: Model) -> Iterator[Example]:
    if not model.mamba3:
        return
    sizes = model._asdict() | {"batch": 1, "nseqs+1": 1000, "nheads": 4, "ngroups": 1, "nangles": 0}
    operations = MAMBA3, *[MAMBA3_BACKWARD] * model.backward
    others: list[dict[str, DType]] = [{}, {"z": model.dtype}, {"B": FLOAT32, "angles": FLOAT32}, {"cu_seqlens": INT32}]
    for operation, seqlen, dtypes, nangles in itertools.product(
        operations, (0, 64, 2**18), others, (0, model.dstate // 2)
    ):
        for backend in (None, "portable"):
            call = example(
                operation, sizes | {"seqlen": seqlen, "nangles": nangles}, model.dtype, dtypes, backend=backend
            )
            angles = call.layouts["angles"]
            yield from (call, call._replace(layouts=call.layouts | {"angles": angles._replace(strides=(0, 0, 0, 1))}))
    for state in (model.dtype, FLOAT32):
        yield from (step := example(MAMBA3_STEP, sizes, model.dtype, {"state_ssm": state}), misaligned(step))
