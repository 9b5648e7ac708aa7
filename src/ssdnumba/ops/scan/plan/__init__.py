"""From a scan's tensors to its launches. Pure, and needs no GPU. Other operations use the scan through these names.

For Mamba-3 the planners take some operands that `ssd` lacks. A token then has another weight in its own output than dt.

- `own_dt` is that weight. dB and dC leave its share out, and `g_dot_x` gets what it takes to add that.
- On Hopper, those of `rotation_of` hold it instead, and B and C are turned on the chip. dB and dC are then whole, and
  the backward also takes those of `GradQKArguments`.
- The backward fills `down_dt`, and on a GPU `boundary_torques`.

For the mixer, unless `against_convolving` says no, they take `conv_weight`, `conv_bias` and `initial_conv_state`, and
convolve x on the chip. The backward must then have an epilogue and no saved states, and needs `convolved_x` as scratch.
"""

from ssdnumba.ops.scan import spec
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.backward import plan_backward, plan_state_gradient
from ssdnumba.ops.scan.plan.convolution import against_convolving
from ssdnumba.ops.scan.plan.forward import plan_chunked, plan_forward
from ssdnumba.ops.scan.plan.portable import tile_dtype
from ssdnumba.ops.scan.plan.records import dt_params_of, interval_count, phases_of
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
    "against_convolving",
    "choose_backend",
    "dt_params_of",
    "interval_count",
    "interval_length",
    "kept_states",
    "phases_of",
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
