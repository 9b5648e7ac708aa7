"""Composes Mamba-3 from the scan and the launches around it, on any device."""

from ssdnumba.ops.mamba3 import spec
from ssdnumba.ops.mamba3.plan.backward import plan_backward
from ssdnumba.ops.mamba3.plan.forward import plan_forward
from ssdnumba.ops.mamba3.plan.step import plan_step
from ssdnumba.plan.operation import Operation

MAMBA3_BACKWARD = Operation(spec.BACKWARD, plan_backward)
MAMBA3 = Operation(spec.FORWARD, plan_forward, MAMBA3_BACKWARD)
MAMBA3_STEP = Operation(spec.STEP, plan_step)
