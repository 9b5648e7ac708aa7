"""`cumsum`."""

from typing import Any

from ssdnumba.cpu.sequences import Arrays
from ssdnumba.dtypes import FLOAT64
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.plan.cumsum import plan_cumsum
from ssdnumba.problem import Options


def _on_cpu(_: None, arrays: Arrays) -> None:
    arrays["out"][...] = arrays["a"].cumsum(-1, dtype=FLOAT64)


CUMSUM = Operation(plan_cumsum, _on_cpu)


def cumsum(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Inclusive sums along the last axis. They accumulate in float64 and are returned in float32."""
    return run_call(CUMSUM, {"a": a, "out": out}, Options(), stream)["out"]
