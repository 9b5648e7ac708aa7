"""What links the slices of a sequence that lie on different devices. The adapters use it; it is not public."""

from functools import partial
from typing import Any

from ssdnumba.cpu import slices as on_cpu
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.ops.states import STATES
from ssdnumba.plan.slices import plan_join, plan_total_decay
from ssdnumba.problem import Options
from ssdnumba.runtime.frameworks import Tensors

TOTAL_DECAY = Operation(plan_total_decay, on_cpu.total_decay)
JOINS = {way: Operation(partial(plan_join, reverse=way), partial(on_cpu.join, reverse=way)) for way in (False, True)}


def summarise(tensors: Tensors, options: Options, added: Any, log: Any) -> None:
    """Write what a slice of `ssd`'s tensors adds to the state, and its sum of dt A as a dense (batch, nheads)."""
    run_call(STATES, tensors | {"final_state": added}, options, None)
    run_call(TOTAL_DECAY, tensors | {"log": log}, options._replace(backend=None), None)


def join(added: Any, logs: Any, start: Any = None, reverse: bool = False) -> Any:
    """The state after all slices, from what each adds, as (slice, chain, value), and its total log decay."""
    return run_call(JOINS[reverse], {"added": added, "logs": logs, "start": start}, Options(), None)["joined"]
