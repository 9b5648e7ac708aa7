"""What links the segments of a sequence."""

import numpy as np

from ssdnumba.dtypes import FLOAT64
from ssdnumba.numerics import Arrays, activate_dt
from ssdnumba.ops.scan.spec import Options


def total_decay(options: Options, arrays: Arrays) -> None:
    dt = activate_dt(arrays["dt"], arrays.get("dt_bias"), options.dt_softplus, options.dt_limit)[1]
    logs = dt * arrays["A"].astype(FLOAT64)
    if "log_decay" in arrays:
        logs += arrays["log_decay"].astype(FLOAT64)
    arrays["log"][...] = logs.sum(1)


def join(reverse: bool, arrays: Arrays) -> None:
    state, order = arrays["joined"], slice(None, None, -1 if reverse else 1)
    state[...] = arrays.get("start", 0)
    for added, log in zip(arrays["added"][order], arrays["logs"][order], strict=True):
        state[...] = state * np.exp(log)[:, None] + added
