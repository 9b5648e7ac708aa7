"""`ssd_step`, `step_buffer` and `ssd_flush`."""

import math
from typing import Any

from ssdnumba.ops.decode.examples import step_examples
from ssdnumba.ops.decode.plan import SSD_FLUSH, SSD_STEP, STEP_BUFFER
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
    buffer: Any = None,
    accepted: Any = None,
    log_decay: Any = None,
) -> Any:
    """One token of `ssd`, computed in float32. Updates `state` in place and returns y.

    Args:
        state: (batch, nheads, headdim, dstate), or a pool of any number of rows with `state_indices`.
        x: (batch, nheads, headdim). `z` and `out` have this shape too.
        dt: (batch, nheads [, headdim]). `dt_bias` is (nheads [, headdim]).
        A: (nheads [, headdim, dstate]).
        B: (batch, ngroups, dstate). `C` has this shape too.
        state_indices: each token's row of the pool. Negative marks padding: no state changes, and y is 0.
        buffer: from `step_buffer`. Tokens then wait in it, and `state` is written only when it is full.
            x, dt, B, C, z and y may then have a token axis after the batch. dt and A must be per head.
        accepted: how many tokens of each row's last step count. The others are taken back. By default, all.
        log_decay: shaped like dt, and added to dt A. It does not combine with `buffer`, which keeps only dt.
    """
    return run_call(SSD_STEP, locals())


@public(STEP_BUFFER)
def step_buffer(state: Any, ngroups: int, dtype: Any, max_tokens: int = 1, *, stream: Any = None) -> Any:
    """An empty buffer for `ssd_step` or `mixer_step`: a tensor with a row for each row of `state`.

    Args:
        dtype: that of x and B, as a name or as any framework's.
        max_tokens: the most that one step will have, up to 8.
    """
    return run_call(STEP_BUFFER, locals())


@public(SSD_FLUSH)
def ssd_flush(
    state: Any,
    buffer: Any,
    A: Any,
    *,
    state_indices: Any = None,
    accepted: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> None:
    """Folds the buffered tokens of these rows into `state`, and empties the rows of `buffer`.

    Call it before a prefill, a copy or a new request uses a row. The arguments are those of `ssd_step`.
    """
    run_call(SSD_FLUSH, locals())
