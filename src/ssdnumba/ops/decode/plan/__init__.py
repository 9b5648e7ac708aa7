"""From a step's tensors to its launches. Other operations use decoding through these names."""

from ssdnumba.ops.decode import spec
from ssdnumba.ops.decode.plan.buffer import buffer_shape, rollback_of
from ssdnumba.ops.decode.plan.buffered_step import new_buffer, plan_buffered, plan_new_buffer
from ssdnumba.ops.decode.plan.headers import plan_acceptance, plan_emptying
from ssdnumba.ops.decode.plan.layer_step import fits_one_launch, plan_layer_step
from ssdnumba.ops.decode.plan.step import plan_step
from ssdnumba.plan.operation import Operation

__all__ = [
    "SSD_FLUSH",
    "SSD_STEP",
    "STEP_BUFFER",
    "buffer_shape",
    "fits_one_launch",
    "plan_acceptance",
    "plan_emptying",
    "plan_layer_step",
    "rollback_of",
]

SSD_STEP = Operation(spec.STEP, plan_step)
SSD_FLUSH = Operation(spec.FLUSH, plan_buffered)
STEP_BUFFER = Operation(spec.NEW_BUFFER, plan_new_buffer, keeps=new_buffer)
