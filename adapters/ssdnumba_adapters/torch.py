"""ssdnumba for PyTorch: autograd, autocast, `torch.compile` and CUDA graphs."""

import ssdnumba
from ssdnumba.ops.scan.plan import SSD_BACKWARD, STATE_GRADIENT, STATES
from ssdnumba_adapters._autograd import refuse_second_derivative
from ssdnumba_adapters._library import Operator
from ssdnumba_adapters._twin import twin

__all__ = ["conv1d", "conv1d_step", "mixer", "mixer_step", "rmsnorm", "ssd", "ssd_step"]

ssd = twin(ssdnumba.ssd)
ssd_step = twin(ssdnumba.ssd_step)
conv1d = twin(ssdnumba.conv1d)
conv1d_step = twin(ssdnumba.conv1d_step)
rmsnorm = twin(ssdnumba.rmsnorm)
mixer = twin(ssdnumba.mixer)
mixer_step = twin(ssdnumba.mixer_step)

# Passes that the other adapters use, and an operator that saved programs name.
final_states = Operator("ssd_states", STATES).with_derivative()
state_gradient = Operator("ssd_state_gradient", STATE_GRADIENT).with_derivative()
Operator("ssd_backward", SSD_BACKWARD, "list").with_derivative(refuse_second_derivative)
