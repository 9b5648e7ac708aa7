"""`ssd_step`."""

import math
from typing import Any

from ssdnumba.ops.decode.plan import SSD_STEP, step_examples
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(SSD_STEP, step_examples)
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
    return run_call(SSD_STEP, locals())
