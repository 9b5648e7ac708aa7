"""From a scan's tensors to its launches. Pure, and needs no GPU. Other operations use the scan through these names.

For Mamba-3 the planners take some operands that `ssd` lacks:

- `own_dt`, a token's weight in its own output. dB, dC and ddt then leave that share out, and the backward also fills
  `down_dt`, `g_dot_x` and, on a GPU, `torques`.
- On Hopper, those of `rotation_of`. B and C are then turned on the chip, and each head gets a `dk` and a `dq`.
"""

from ssdnumba.ops.scan import spec
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.backward import plan_backward, plan_state_gradient
from ssdnumba.ops.scan.plan.forward import plan_chunked, plan_forward
from ssdnumba.ops.scan.plan.portable import tile_dtype
from ssdnumba.ops.scan.plan.records import dt_params_of, interval_count, rotation_of
from ssdnumba.ops.scan.plan.saved import interval_length, kept_states
from ssdnumba.ops.scan.plan.segments import plan_join, plan_total_decay
from ssdnumba.ops.scan.spec import Problem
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
    "Problem",
    "choose_backend",
    "dt_params_of",
    "interval_count",
    "interval_length",
    "kept_states",
    "rotation_of",
    "tile_dtype",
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
