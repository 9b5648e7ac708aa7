"""What links the slices of a sequence."""

import numpy as np

from ssdnumba.cpu.chunk import step_sizes
from ssdnumba.cpu.sequences import Arrays
from ssdnumba.dtypes import FLOAT64
from ssdnumba.problem import Problem


def total_decay(problem: Problem, arrays: Arrays) -> None:
    steps = step_sizes(problem, arrays["dt"], arrays.get("dt_bias"))[1]
    arrays["log"][...] = steps.sum(1) * arrays["A"].astype(FLOAT64)


def join(_: None, arrays: Arrays, reverse: bool) -> None:
    state, order = arrays["joined"], slice(None, None, -1 if reverse else 1)
    state[...] = arrays.get("start", 0)
    for added, log in zip(arrays["added"][order], arrays["logs"][order], strict=True):
        state[...] = state * np.exp(log)[:, None] + added
