"""Plans a scan with `seq_idx`.

The forward takes the documents as packed sequences, so that not even a NaN crosses between them. The backward's
grids and workspace would need their number, which the host does not know. It forgets the state by a decay of 0.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ssdnumba.dtypes import INT32
from ssdnumba.ops.scan.kernels.config import FillStates, FillStatesArguments
from ssdnumba.ops.scan.plan import portable
from ssdnumba.ops.scan.plan.launches import documents_of, snapshots_of
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy, repacked, scratch_along
from ssdnumba.plan.documents import without_padding
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import can_start_early

BY_TOKEN = "x", "dt", "B", "C", "z", "dy", "log_decay"


def with_initial_states_apart(builder: Builder, problem: Problem, operands: Operands) -> Operands:
    """One block may write a row's final state before another has read its initial one, which may be the same memory."""
    final = operands.get("final_state")
    is_callers = final is not None and final.address.buffer not in builder.results
    if "initial_state" not in operands or not (is_callers or "initial_state_indices" in operands):
        return operands
    # A scan of no tokens copies rows.
    copying = {name: operands[name] for name in ("x", "dt", "B", "C", "out", "initial_state")}
    if rows := operands.get("initial_state_indices", operands.get("state_indices")):
        copying["initial_state_indices"] = rows
    copying["final_state"] = states = builder.scratch(problem.state_shape, problem.state_dtype)
    with builder.scope():
        portable.plan_chunk_scan(builder, problem._replace(seqlen=0), copying)
    return operands | {"initial_state": states}


def _as_one_row(operand: Operand) -> Operand | None:
    merged = operand.merged(0)
    return merged and merged.with_rank(len(operand.shape))


def packed_problem(problem: Problem) -> Problem:
    return problem._replace(batch=1, seqlen=problem.batch * problem.seqlen, packed=True, row_tokens=problem.seqlen)


@contextmanager
def as_packed(builder: Builder, problem: Problem, operands: Operands) -> Iterator[tuple[Problem, Operands]]:
    """The same scan with the rows end to end, through copies if their strides do not allow that."""
    tokens, out = problem.batch * problem.seqlen, operands["out"]
    staged = out if _as_one_row(out) else scratch_along(builder, out.shape, out.dtype, axis=3)
    packed = operands | {"out": staged, "cu_seqlens": builder.scratch((tokens + 1,), INT32)}
    for name in (name for name in (*BY_TOKEN, "out") if name in packed):
        given = packed[name]
        row = _as_one_row(given) or _as_one_row(repacked(builder, name, given, given.dtype, len(given.shape) - 1))
        assert row is not None
        packed[name] = row
    yield packed_problem(problem), packed
    if staged is not out:
        copy(builder, f"copy of y to strides {out.strides}", staged, out)


def fill_unscanned_states(builder: Builder, problem: Problem, operands: Operands) -> None:
    """After the chunk scan."""
    has_marks = "marks" in operands
    finals = problem.nseqs if has_marks and "final_state" in operands else 0
    snapshots = problem.nseqs if has_marks and "checkpoint_indices" in operands else 0
    if "snapshots" in operands:
        snapshots = operands["snapshots"].shape[0]
    if finals or snapshots:
        arguments = FillStatesArguments(
            documents_of(operands, problem.batch, problem.seqlen), problem.nheads, problem.headdim, problem.dstate,
            finals, tensor_of(operands.get("initial_state")), tensor_of(operands.get("final_state")),
            snapshots_of(operands, 0),
        )  # fmt: skip
        kernel = FillStates(can_start_early(builder))
        builder.launch("the states that the scan skips", kernel, (finals + snapshots) * problem.nheads, arguments)


def as_decays(builder: Builder, operands: Operands, unmasked: Collection[str]) -> Operands:
    """With the marks among the log decays. 0 times NaN is NaN, so the `unmasked` tensors lose their padding."""
    others = dict(operands)
    if (marks := others.pop("marks", None)) is None:
        return others
    copies = {
        name: without_padding(builder, name, others[name], marks, takes_marks=name == "log_decay")
        for name in unmasked
        if name in others
    }
    return others | {"log_decay": replace(marks, shape=others["dt"].shape, strides=(*marks.strides, 0))} | copies
