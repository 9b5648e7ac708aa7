"""ssdnumba for PyTorch: autograd, autocast, `torch.compile` and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import ssdnumba
from ssdnumba.ops.scan.plan import SSD_BACKWARD, SSD_SNAPSHOTS, STATE_GRADIENT, STATES
from ssdnumba_adapters._autograd import Differentiable, refuse_second_derivative
from ssdnumba_adapters._library import Operator
from ssdnumba_adapters._twin import twin

__all__ = [
    "conv1d",
    "conv1d_step",
    "mixer",
    "mixer_flush",
    "mixer_step",
    "rmsnorm",
    "ssd",
    "ssd_flush",
    "ssd_step",
    "step_buffer",
]

ssd: Callable[..., tuple[Any, Any]] = twin(ssdnumba.ssd)
ssd_step = twin(ssdnumba.ssd_step)
conv1d = twin(ssdnumba.conv1d)
conv1d_step = twin(ssdnumba.conv1d_step)
rmsnorm = twin(ssdnumba.rmsnorm)
mixer: Callable[..., tuple[Any, Any, Any]] = twin(ssdnumba.mixer)
mixer_step = twin(ssdnumba.mixer_step)
ssd_flush = twin(ssdnumba.ssd_flush)
mixer_flush = twin(ssdnumba.mixer_flush)
step_buffer = ssdnumba.step_buffer  # it only allocates, so it needs no operator

# Passes that the other adapters use, and two operators that saved programs name.
ssd_with_snapshots = Differentiable(SSD_SNAPSHOTS)
state_gradient = Operator("ssd_state_gradient", STATE_GRADIENT).with_derivative()
Operator("ssd_states", STATES).with_derivative()
Operator("ssd_backward", SSD_BACKWARD, "list").with_derivative(refuse_second_derivative)
