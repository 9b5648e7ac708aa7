"""Composes the mixer from the plans of the convolution, the scan and the norm, on any device."""

from ssdnumba.ops.mixer import spec
from ssdnumba.ops.mixer.plan.parts import with_A
from ssdnumba.ops.mixer.plan.sequences import kept_for_backward, plan_backward, plan_forward
from ssdnumba.ops.mixer.plan.step import plan_flush, plan_step, step_sizes
from ssdnumba.plan.operation import Operation

__all__ = ["MIXER", "MIXER_BACKWARD", "MIXER_FLUSH", "MIXER_STEP", "step_sizes", "with_A"]

MIXER_BACKWARD = Operation(spec.BACKWARD, plan_backward)
_SAVING = Operation(spec.SAVING, plan_forward, Operation(spec.FROM_SAVED, plan_backward), keeps=kept_for_backward)
MIXER = Operation(spec.FORWARD, plan_forward, MIXER_BACKWARD, saving=_SAVING)
MIXER_STEP = Operation(spec.STEP, plan_step)
MIXER_FLUSH = Operation(spec.FLUSH, plan_flush)
