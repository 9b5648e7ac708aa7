"""Passes that follow only the state, or only its gradient. The adapters use them; they are not public."""

from ssdnumba.cpu.backward import state_gradient
from ssdnumba.cpu.forward import forward
from ssdnumba.ops.call import Operation
from ssdnumba.plan.backward import plan_state_gradient
from ssdnumba.plan.forward import plan_states

STATES = Operation(plan_states, forward)
STATE_GRADIENT = Operation(plan_state_gradient, state_gradient)
