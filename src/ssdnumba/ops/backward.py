"""`ssd_backward`."""

import math
from typing import Any, NamedTuple

from ssdnumba.cpu.backward import backward
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.plan.backward import plan_backward
from ssdnumba.problem import gradient_name, read_options

BACKWARD = Operation(plan_backward, backward)


class Gradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    dt_bias: Any
    initial_state: Any


def ssd_backward(
    dy: Any,
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    dfinal_state: Any = None,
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
) -> Gradients:
    """The gradients of `ssd`'s inputs, from those of y and, optionally, of the final state.

    It needs only the forward's inputs. The same call gives the same bits.
    """
    tensors = {
        "x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias,
        "initial_state": initial_state, "cu_seqlens": cu_seqlens, "dy": dy, "dfinal_state": dfinal_state,
    }  # fmt: skip
    run_call(BACKWARD, tensors, read_options(backend, dt_softplus, dt_limit, batch_invariant), stream)
    return Gradients._make(tensors.get(gradient_name(name)) for name in Gradients._fields)
