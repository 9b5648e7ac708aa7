"""`cumsum`."""

from typing import Any

from ssdnumba.ops.cumsum.plan import CUMSUM, cumsum_examples
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(CUMSUM, cumsum_examples)
def cumsum(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Inclusive sums along the last axis. They accumulate in float64 and are returned in float32."""
    return run_call(CUMSUM, locals())
