"""Calls that between them make the step's planners choose every kernel that they can."""

from collections.abc import Iterator
from itertools import product

from ssdnumba.dtypes import FLOAT32
from ssdnumba.layout import Layout, dense_strides
from ssdnumba.ops.decode.plan import SSD_STEP
from ssdnumba.ops.decode.plan.buffer import buffer_shape
from ssdnumba.plan.catalogue import Example, Model, example, misaligned


def step_examples(model: Model) -> Iterator[Example]:
    sizes = {"batch": 1, "nheads": 1, "ngroups": 1} | model._asdict()
    for state in (model.dtype, FLOAT32):
        call = example(SSD_STEP, sizes, model.dtype, {"state": state})
        shape = buffer_shape(call.layouts["state"].shape, 1, 1, model.dtype)
        buffer = {"buffer": Layout(shape, dense_strides(shape), model.dtype, 0, 0, True)}
        for each, more in product((call, misaligned(call)), ({}, buffer, {"log_decay": call.layouts["dt"]})):
            yield each._replace(layouts=each.layouts | more)
