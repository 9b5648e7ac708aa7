"""The norm's tensors and options."""

from functools import partial
from typing import Any, NamedTuple

from ssdnumba.spec.args import Arg, Output, gradients_of
from ssdnumba.spec.common import check_groups
from ssdnumba.spec.op_spec import OpSpec
from ssdnumba.spec.options import Backend, Epsilon, Flag, OptionalSize


class NormOptions(NamedTuple):
    eps: Epsilon = 1e-5
    group_size: OptionalSize = None
    norm_before_gate: Flag = False
    backend: Backend = None


class RMSNormGradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    weight: Any
    bias: Any
    z: Any


_INPUTS = (
    Arg("x", "... channels"),
    Arg("weight", "channels"),
    Arg("bias", "channels", optional=True),
    Arg("z", like="x", optional=True),
)
_norm = partial(
    OpSpec, options=NormOptions, check=lambda sizes, options: check_groups(sizes["channels"], options.group_size)
)

FORWARD = _norm("rmsnorm", _INPUTS, (Output("out", like="x"),))
BACKWARD = _norm(
    "rmsnorm_backward",
    (Arg("dy", like="x"), *_INPUTS),
    gradients_of(RMSNormGradients._fields),
    returns=RMSNormGradients,
)
