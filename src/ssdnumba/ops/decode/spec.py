"""The step's tensors and options."""

from typing import NamedTuple

from ssdnumba.spec.args import Arg, Indices, Output
from ssdnumba.spec.common import check_heads
from ssdnumba.spec.op_spec import OpSpec
from ssdnumba.spec.options import NO_LIMIT, Backend, Flag, Limits


class StepOptions(NamedTuple):
    dt_softplus: Flag = False
    dt_limit: Limits = NO_LIMIT
    backend: Backend = None


STEP = OpSpec(
    "ssd_step",
    (
        Arg("x", "batch nheads headdim"),
        Arg("dt", "batch nheads | batch nheads headdim"),
        Arg("A", "nheads | nheads headdim dstate"),
        Arg("B", "batch ngroups dstate"),
        Arg("C", like="B"),
        Arg("D", "nheads | nheads headdim | nheads 1", optional=True),
        Arg("z", like="x", optional=True),
        Arg("dt_bias", "nheads | nheads headdim", optional=True),
        Indices("state_indices", "batch"),
        Arg("state", "batch nheads headdim dstate", rows=("state_indices",), written=True),
    ),
    (Output("out", like="x"),),
    StepOptions,
    derived={"dstate": lambda sizes, shapes, options: shapes["B"][-1] if shapes["B"] else None},
    check=check_heads,
)
