"""`ssd` and `explain`."""

import math
from typing import Any

from ssdnumba.cpu.forward import forward
from ssdnumba.errors import ArgumentTypeError
from ssdnumba.ops.call import Operation, plan_call, run_call
from ssdnumba.plan.forward import plan_forward
from ssdnumba.plan.plan import Plan
from ssdnumba.problem import read_options

FORWARD = Operation(plan_forward, forward)


def ssd(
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
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    return_final_state: bool = True,
    out: Any = None,
    final_state: Any = None,
    state_indices: Any = None,
    initial_state_indices: Any = None,
) -> tuple[Any, Any]:
    """Mamba-2's scan, on any DLPack tensors. Returns `(y, final_state)` in x's framework.

    For each head, with a state S of shape (headdim, dstate):

        dt_t = clip(softplus(dt_t + dt_bias), *dt_limit)     softplus only if `dt_softplus`
        S_t  = exp(dt_t A) S_{t-1} + dt_t x_t B_t^T
        y_t  = (S_t C_t + D x_t) silu(z_t)

    Args:
        x: (batch, seqlen, nheads, headdim). `z` and `out` have this shape too.
        dt: (batch, seqlen, nheads).
        A: (nheads,). `dt_bias` has this shape too.
        B: (batch, seqlen, ngroups, dstate). `C` has this shape too.
        D: (nheads,), (nheads, headdim) or (nheads, 1).
        initial_state: (nseqs, nheads, headdim, dstate). `final_state` is a buffer of this shape.
        cu_seqlens: nseqs + 1 offsets of sequences that are packed into a batch of 1.
        batch_invariant: keep a sequence's bits the same whatever else is in the call.
        backend: "hopper", "portable" or "cpu". By default the tensors decide.
        stream: a CUDA stream or its handle. By default, the framework's current one.
        state_indices: the row of the pool `final_state` that each sequence writes. Negative marks padding.
        initial_state_indices: the row of `initial_state` that each reads. Negative starts from zero.
    """
    tensors = {
        "x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias,
        "initial_state": initial_state, "cu_seqlens": cu_seqlens, "out": out, "final_state": final_state,
        "state_indices": state_indices, "initial_state_indices": initial_state_indices,
    }  # fmt: skip
    run_call(
        FORWARD, tensors, read_options(backend, dt_softplus, dt_limit, batch_invariant, return_final_state), stream
    )
    return tensors["out"], tensors["final_state"] if return_final_state else None


def explain(x: Any, dt: Any, A: Any, B: Any, C: Any, **keywords: Any) -> Plan:
    """What `ssd` would do with these arguments. Nothing is compiled, allocated or run."""
    defaults = ssd.__kwdefaults__ or {}
    if unknown := keywords.keys() - defaults.keys():
        raise ArgumentTypeError(f"explain() got {', '.join(sorted(unknown))}, which ssd() does not take")
    rest = defaults | keywords
    options = read_options(
        *map(rest.pop, ("backend", "dt_softplus", "dt_limit", "batch_invariant", "return_final_state"))
    )
    stream = rest.pop("stream")
    return plan_call(FORWARD, {"x": x, "dt": dt, "A": A, "B": B, "C": C, **rest}, options, stream)
