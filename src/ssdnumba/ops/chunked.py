"""`ssd_chunked`."""

from typing import Any

from ssdnumba.cpu.forward import forward_chunked
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.plan.forward import plan_chunked
from ssdnumba.problem import NO_LIMIT, read_options

CHUNKED = Operation(plan_chunked, forward_chunked)


def ssd_chunked(
    x: Any,
    delta: Any,
    delta_a: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    initial_state: Any = None,
    out: Any = None,
    final_state: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The scan on the tensors of CUTLASS's example 111. Returns `(y, final_state)`.

    Args:
        x: (batch, nheads, headdim, nchunks, chunk). `z` and `out` have this shape too.
        delta: (batch, nheads, nchunks, chunk): the step sizes, taken as they are.
        delta_a: the same shape: each token's log decay, independent of `delta`.
        B: (batch, ngroups, dstate, nchunks, chunk). `C` has this shape too.

    The other arguments are those of `ssd`.
    """
    tensors = {
        "x": x, "delta": delta, "delta_a": delta_a, "B": B, "C": C, "D": D, "z": z,
        "initial_state": initial_state, "out": out, "final_state": final_state,
    }  # fmt: skip
    run_call(CHUNKED, tensors, read_options(backend, False, NO_LIMIT), stream)
    return tensors["out"], tensors["final_state"]
