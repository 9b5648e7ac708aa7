"""Plans `ssd`, its pass for the states alone, and `ssd_chunked`."""

from ssdnumba.ops.scan.cpu.forward import forward
from ssdnumba.ops.scan.kernels.arguments import NO_INTERVALS
from ssdnumba.ops.scan.plan import hopper, portable
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.documents import as_packed, fill_unscanned_states, with_initial_states_apart
from ssdnumba.ops.scan.plan.saved import intervals_of, saved_states_of
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy
from ssdnumba.plan.documents import with_marks
from ssdnumba.plan.operand import Operand
from ssdnumba.plan.operation import Call, Verdict


def plan_forward(builder: Builder, call: Call) -> Verdict:
    """Without `out`, it makes only the final state."""
    problem, verdict = Problem.of(call), choose_backend(builder, call)
    operands = with_marks(builder, call.operands)
    if builder.on_cpu:
        builder.call_on_host(forward, operands, problem)
        return verdict._replace(problem=problem)
    # TMA cannot describe an empty tensor, and all that is left to do then is to copy states.
    on_hopper, intervals = verdict.backend == "hopper" and operands["x"].size > 0, NO_INTERVALS
    plan_chunk_scan = (hopper if on_hopper else portable).plan_chunk_scan
    if saved := saved_states_of(builder, call):
        intervals = intervals_of(problem.batch, problem.seqlen, on_hopper, "initial_state" in operands)
        operands = operands | {"saved": saved}
    if "marks" in operands:
        operands = with_initial_states_apart(builder, problem, operands)
        with as_packed(builder, problem, operands) as packed:
            plan_chunk_scan(builder, *packed)
    else:
        plan_chunk_scan(builder, problem, operands, intervals)
    if "marks" in operands or "snapshots" in operands:
        fill_unscanned_states(builder, problem, operands)
    return verdict._replace(problem=problem)


def _by_token(chunked: Operand) -> Operand | None:
    """From (batch, head [, channel], chunk, token of the chunk) to `ssd`'s axes, if the strides allow it."""
    merged = chunked.merged(len(chunked.shape) - 2)
    return merged and merged.permuted(0, len(merged.shape) - 1, *range(1, len(merged.shape) - 1))


def plan_chunked(builder: Builder, call: Call) -> Verdict:
    operands, renamed = dict(call.operands), {"delta": "dt", "delta_a": "log_decay"}
    out = dense_out = operands["out"]
    for name in ("x", "delta", "delta_a", "B", "C", "z", "out"):
        if name not in operands:
            continue
        given = operands.pop(name)
        flat = _by_token(given)
        if flat is None:
            dense = builder.scratch(given.shape, given.dtype)
            flat = _by_token(dense)
            if name == "out":
                dense_out = dense
            else:
                copy(builder, f"copy of {name}, whose chunks do not follow each other", given, dense)
        assert flat is not None
        operands[renamed.get(name, name)] = flat
    verdict = plan_forward(builder, Call(operands, call.sizes | {"seqlen": operands["x"].shape[1]}, call.options))
    if dense_out is not out:
        copy(builder, f"copy of y to strides {out.strides}", dense_out, out)
    return verdict
