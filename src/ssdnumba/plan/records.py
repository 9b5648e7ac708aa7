"""Fills in the parameter records that both GPU backends take."""

from ssdnumba.kernels.arguments import Heads, Sequences
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.problem import Problem
from ssdnumba.tiles.sizes import TILE, ceil_div
from ssdnumba.tiles.tensor import Steps


def heads_of(problem: Problem) -> Heads:
    per_head = ceil_div(problem.headdim, TILE)
    return Heads(problem.headdim, problem.dstate, per_head, per_head * problem.nheads // problem.ngroups)


def strip_count(problem: Problem) -> int:
    return problem.nheads * ceil_div(problem.headdim, TILE)


def sequences_of(problem: Problem, operands: Operands) -> Sequences:
    final_rows = operands.get("state_indices")
    initial_pool, final_pool = (
        operands[name].shape[0] if name in operands else 0 for name in ("initial_state", "final_state")
    )
    return Sequences(
        total=problem.nseqs,
        tokens=problem.seqlen,
        offsets=tensor_of(operands.get("cu_seqlens")),
        initial_rows=tensor_of(operands.get("initial_state_indices", final_rows)),
        final_rows=tensor_of(final_rows),
        initial_pool=initial_pool,
        final_pool=final_pool,
    )


def steps_of(problem: Problem, operands: Operands) -> Steps:
    dt, A, bias, log_decay = (tensor_of(operands.get(name)) for name in ("dt", "A", "dt_bias", "log_decay"))
    return Steps(dt, A, bias, log_decay, int(problem.options.softplus), *problem.float32_limits)
