"""The norm's tensors and options."""

from functools import partial
from typing import Any, NamedTuple

from ssdnumba.spec.args import Arg, Output, gradients_of
from ssdnumba.spec.common import check_groups
from ssdnumba.spec.op_spec import OpSpec
from ssdnumba.spec.options import Backend, Epsilon, Flag, OptionalFloatName, OptionalSize


class NormOptions(NamedTuple):
    eps: Epsilon = 1e-5
    group_size: OptionalSize = None
    norm_before_gate: Flag = False
    backend: Backend = None


class AddNormOptions(NamedTuple):
    eps: Epsilon = 1e-5
    total_dtype: OptionalFloatName = None
    out_dtype: OptionalFloatName = None
    backend: Backend = None


class AddNormBackwardOptions(NamedTuple):
    eps: Epsilon = 1e-5
    x_dtype: OptionalFloatName = None
    residual_dtype: OptionalFloatName = None
    backend: Backend = None


class AddRMSNormGradients(NamedTuple):
    """That of the residual is None without a `residual_dtype`, and that of the bias without a bias."""

    x: Any
    residual: Any
    weight: Any
    bias: Any


class RMSNormGradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    weight: Any
    bias: Any
    z: Any


_X = Arg("x", "... channels")
_PARAMETERS = Arg("weight", "channels"), Arg("bias", "channels", optional=True)
_INPUTS = _X, *_PARAMETERS, Arg("z", like="x", optional=True)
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


def _backward_from(total: str, name: str) -> OpSpec:
    return OpSpec(
        name,
        (Arg("dy", "... channels"), Arg(total, like="dy"), *_PARAMETERS, Arg("dtotal", like="dy", optional=True)),
        (
            Output("dx", like="dy", dtype_from=("x_dtype",)),
            Output("dresidual", like="dy", dtype_from=("residual_dtype",), flag="residual_dtype"),
            *gradients_of(("weight", "bias")),
        ),
        AddNormBackwardOptions,
        leader="dy",
        returns=AddRMSNormGradients,
    )


ADD = OpSpec(
    "add_rmsnorm",
    (_X, Arg("residual", like="x", optional=True), *_PARAMETERS),
    (
        Output("out", like="x", dtype_from=("out_dtype",)),
        Output("total", like="x", dtype_from=("total_dtype", "residual")),
    ),
    AddNormOptions,
)
ADD_BACKWARD = _backward_from("total", "add_rmsnorm_backward")
ADD_SAVING = ADD.keeping("add_rmsnorm_saving", Output("rounded_total", like="x", dtype_from=("out_dtype",)))
ADD_FROM_SAVED = _backward_from("rounded_total", "add_rmsnorm_backward_from_saved")
