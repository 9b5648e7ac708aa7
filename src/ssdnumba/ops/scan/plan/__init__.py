"""From a scan's tensors to its launches. Pure, and needs no GPU. Other operations use the scan through these names."""

from ssdnumba.ops.scan import spec
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.backward import plan_backward, plan_state_gradient
from ssdnumba.ops.scan.plan.forward import plan_chunked, plan_forward
from ssdnumba.ops.scan.plan.records import dt_params_of
from ssdnumba.ops.scan.plan.saved import kept_states
from ssdnumba.ops.scan.plan.segments import plan_join, plan_total_decay
from ssdnumba.plan.operation import Operation

__all__ = [
    "JOIN",
    "SSD",
    "SSD_BACKWARD",
    "SSD_CHUNKED",
    "SSD_SNAPSHOTS",
    "STATES",
    "STATE_GRADIENT",
    "TOTAL_DECAY",
    "choose_backend",
    "dt_params_of",
    "kept_states",
]

SSD_BACKWARD = Operation(spec.BACKWARD, plan_backward)
_SAVING = Operation(spec.SAVING, plan_forward, Operation(spec.FROM_SAVED, plan_backward), keeps=kept_states)
SSD = Operation(spec.FORWARD, plan_forward, SSD_BACKWARD, saving=_SAVING)
SSD_SNAPSHOTS = Operation(spec.SNAPSHOTS, plan_forward, SSD_BACKWARD)
SSD_CHUNKED = Operation(spec.CHUNKED, plan_chunked)
STATES = Operation(spec.STATES, plan_forward)
STATE_GRADIENT = Operation(spec.STATE_GRADIENT, plan_state_gradient)
TOTAL_DECAY = Operation(spec.TOTAL_DECAY, plan_total_decay)
JOIN = Operation(spec.JOIN, plan_join)
