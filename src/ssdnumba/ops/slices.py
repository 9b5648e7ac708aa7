"""What links the slices of a sequence that lie on different devices. The adapters use it; it is not public."""

from functools import partial
from typing import Any

from ssdnumba.cpu import slices as on_cpu
from ssdnumba.ops.call import Operation, Tensors, run_call
from ssdnumba.plan.slices import plan_join, plan_total_decay
from ssdnumba.problem import Options

TOTAL_DECAY = Operation(plan_total_decay, on_cpu.total_decay)
JOINS = {way: Operation(partial(plan_join, reverse=way), partial(on_cpu.join, reverse=way)) for way in (False, True)}


def total_log_decay(tensors: Tensors, options: Options) -> Any:
    """The sum of dt A over the tokens of `ssd`'s tensors, as (batch, nheads)."""
    return run_call(TOTAL_DECAY, dict(tensors), options, None)["log"]


def join(added: Any, logs: Any, start: Any = None, reverse: bool = False) -> Any:
    """The state after all slices, from what each adds, as (slice, chain, value), and its total log decay."""
    return run_call(JOINS[reverse], {"added": added, "logs": logs, "start": start}, Options(), None)["joined"]
