"""The convolution's tensors and options."""

from dataclasses import replace
from typing import Any, NamedTuple

from ssdnumba.spec.args import Arg, Indices, Output, gradients_of
from ssdnumba.spec.common import (
    CU_SEQLENS,
    MASK,
    POOL_INDICES,
    READ_ROWS,
    SEQ_IDX,
    WRITTEN_ROWS,
    check_width,
    count_sequences,
    state_length,
)
from ssdnumba.spec.op_spec import OpSpec
from ssdnumba.spec.options import Activation, Backend, Flag


class ForwardOptions(NamedTuple):
    activation: Activation = None
    backend: Backend = None
    return_final_state: Flag = True


class ConvOptions(NamedTuple):
    activation: Activation = None
    backend: Backend = None


class Conv1dGradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    weight: Any
    bias: Any
    initial_state: Any


_PARAMETERS = Arg("weight", "channels width"), Arg("bias", "channels", optional=True)
_INPUTS = (
    Arg("x", "batch seqlen channels", autocast=True),
    *_PARAMETERS,
    Arg("initial_state", "nseqs channels initial_length", optional=True, rows=READ_ROWS),
    CU_SEQLENS,
    SEQ_IDX,
    MASK,
)
_FINAL_AXES, _OUT = "nseqs channels final_length", Output("out", like="x")
_DERIVED = {"nseqs": count_sequences, "initial_length": state_length("initial_state")}

FORWARD = OpSpec(
    "conv1d",
    (*_INPUTS, *POOL_INDICES),
    (
        _OUT,
        Output(
            "final_state",
            _FINAL_AXES,
            rows=WRITTEN_ROWS,
            any_float=True,
            may_be="initial_state",
            flag="return_final_state",
        ),
    ),
    ForwardOptions,
    _DERIVED | {"final_length": state_length("final_state")},
    check_width,
)
BACKWARD = OpSpec(
    "conv1d_backward",
    (Arg("dy", like="x"), Arg("dfinal_state", _FINAL_AXES, optional=True), *_INPUTS),
    gradients_of(Conv1dGradients._fields),
    ConvOptions,
    _DERIVED | {"final_length": state_length("dfinal_state")},
    check_width,
    returns=Conv1dGradients,
)
STEP = OpSpec(
    "conv1d_step",
    (
        Arg("x", "batch channels"),
        *_PARAMETERS,
        Indices("state_indices", "batch"),
        Arg("state", "batch channels length", rows=WRITTEN_ROWS, written=True),
    ),
    (_OUT,),
    ConvOptions,
    {"length": state_length("state")},
    check_width,
)
# The mixer's step with a buffer, which holds `undo` and `pending`.
DRAFTS = OpSpec(
    "conv1d_drafts",
    (
        Arg("state", "batch channels length", rows=WRITTEN_ROWS, written=True),
        Arg("undo", "pool max_tokens channels", written=True),
        Indices("pending", "pool"),
        Indices("state_indices", "batch"),
        Indices("accepted", "batch"),
        Arg("x", "batch drafts channels", optional=True),
        *(replace(arg, optional=True) for arg in _PARAMETERS),
    ),
    (_OUT,),
    ConvOptions,
    leader="state",
)
