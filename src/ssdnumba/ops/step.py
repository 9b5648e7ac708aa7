"""`ssd_step`."""

import math
from typing import Any

from ssdnumba.cpu.step import step
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.plan.step import plan_step
from ssdnumba.problem import read_options

STEP = Operation(plan_step, step)


def ssd_step(
    state: Any,
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    state_indices: Any = None,
    out: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> Any:
    """One token of `ssd`, computed in float32. Updates `state` in place and returns y.

    Args:
        state: (batch, nheads, headdim, dstate), or a pool of any number of rows with `state_indices`.
        x: (batch, nheads, headdim). `z` and `out` have this shape too.
        dt: (batch, nheads [, headdim]). `dt_bias` is (nheads [, headdim]).
        A: (nheads [, headdim, dstate]).
        B: (batch, ngroups, dstate). `C` has this shape too.
        state_indices: each token's row of the pool. Negative marks padding: no state changes, and y is 0.
    """
    tensors = {
        "x": x, "state": state, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias,
        "state_indices": state_indices, "out": out,
    }  # fmt: skip
    return run_call(STEP, tensors, read_options(backend, dt_softplus, dt_limit), stream)["out"]
