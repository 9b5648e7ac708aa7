"""Fills in the parameter records that both GPU backends take."""

from typing import Any

import numpy as np

from ssdnumba.dsl.tiles.sizes import TILE, ceil_div
from ssdnumba.dsl.tiles.tensor import DtParams
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.kernels.arguments import Heads
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.operand import Operands, tensor_of


def heads_of(problem: Problem) -> Heads:
    per_head = ceil_div(problem.headdim, TILE)
    return Heads(problem.headdim, problem.dstate, per_head, per_head * problem.nheads // problem.ngroups)


def head_tile_count(problem: Problem) -> int:
    return problem.nheads * ceil_div(problem.headdim, TILE)


def dt_params_of(operands: Operands, options: Any) -> DtParams:
    dt, A, bias, log_decay = (tensor_of(operands.get(name)) for name in ("dt", "A", "dt_bias", "log_decay"))
    with np.errstate(over="ignore"):
        lower, upper = np.array(options.dt_limit, FLOAT32).tolist()
    return DtParams(dt, A, bias, log_decay, int(options.dt_softplus), lower, upper)
