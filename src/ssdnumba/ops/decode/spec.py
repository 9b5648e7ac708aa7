"""The step's tensors and options."""

from dataclasses import replace
from typing import NamedTuple

from ssdnumba.spec.args import Arg, Indices, Kept, Output
from ssdnumba.spec.common import ACCEPTED, BUFFER, SKIP, check_heads
from ssdnumba.spec.op_spec import OpSpec
from ssdnumba.spec.options import NO_LIMIT, Backend, BackendOnly, Flag, FloatType, Limits, Size

CAPACITY = 16  # tokens in a step buffer. More would save writes of the state, and cost as much in reads of the buffer
MAX_TOKENS = 8  # in one step: the columns of a tensor-core product


class StepOptions(NamedTuple):
    dt_softplus: Flag = False
    dt_limit: Limits = NO_LIMIT
    backend: Backend = None


class BufferOptions(NamedTuple):
    ngroups: Size
    dtype: FloatType
    max_tokens: Size = 1


_A = Arg("A", "nheads | nheads headdim dstate")
_STATE = Arg("state", "batch nheads headdim dstate", rows=("state_indices",), written=True)

STEP = OpSpec(
    "ssd_step",
    (
        Arg("x", "batch nheads headdim | batch tokens nheads headdim"),
        Arg("dt", "batch nheads | batch nheads headdim | batch tokens nheads"),
        _A,
        Arg("B", "batch ngroups dstate | batch tokens ngroups dstate"),
        Arg("C", like="B"),
        SKIP,
        Arg("z", like="x", optional=True),
        Arg("dt_bias", "nheads | nheads headdim", optional=True),
        Indices("state_indices", "batch"),
        _STATE,
        BUFFER,
        ACCEPTED,
        Arg("log_decay", like="dt", optional=True, excludes=("buffer",)),
    ),
    (Output("out", like="x"),),
    StepOptions,
    derived={"dstate": lambda sizes, shapes, options: shapes["B"][-1] if shapes["B"] else None},
    check=check_heads,
)
FLUSH = OpSpec(
    "ssd_flush",
    (_STATE, replace(BUFFER, optional=False), _A, Indices("state_indices", "batch"), ACCEPTED),
    (),
    BackendOnly,
    leader="state",
    returns=lambda: None,
)
NEW_BUFFER = OpSpec(
    "step_buffer",
    (Arg("state", "pool nheads headdim dstate"),),
    (Kept("buffer", BUFFER.axes),),
    BufferOptions,
    derived={"ngroups": lambda sizes, shapes, options: options.ngroups},
    check=check_heads,
    leader="state",
)
