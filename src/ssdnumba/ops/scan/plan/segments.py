"""Plans the two operations that link the segments of a sequence."""

from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.cpu import segments as cpu
from ssdnumba.ops.scan.kernels.config import JoinSegments, JoinSegmentsArguments, SumLogDecays, SumLogDecaysArguments
from ssdnumba.ops.scan.plan.records import dt_params_of
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import tensor_of
from ssdnumba.plan.operation import Call, Verdict, on_any_gpu
from ssdnumba.plan.row_sums import add_rows


def plan_total_decay(builder: Builder, call: Call) -> Verdict:
    operands, (batch, seqlen, nheads) = call.operands, call.operands["dt"].shape
    if builder.on_cpu:
        builder.call_on_host(cpu.total_decay, operands, call.options)
        return on_any_gpu(builder, call)
    runs = ceil_div(seqlen, SumLogDecays.tokens)
    sums = builder.scratch((runs, batch, nheads), FLOAT32)
    arguments = SumLogDecaysArguments(dt_params_of(operands, call.options), tensor_of(sums), batch, seqlen, nheads)
    builder.launch("each run's log decay", SumLogDecays(), runs * batch * ceil_div(nheads, WARP), arguments)
    add_rows(builder, {"log": sums}, operands, runs)
    return on_any_gpu(builder, call)


def plan_join(builder: Builder, call: Call) -> Verdict:
    added, logs, (segments, chains, values) = (
        call.operands["added"],
        call.operands["logs"],
        call.operands["added"].shape,
    )
    if builder.on_cpu:
        builder.call_on_host(cpu.join, call.operands, call.options.reverse)
        return on_any_gpu(builder, call)
    if call.options.reverse:
        added, logs = added.flipped(), logs.flipped()
    tensors = map(tensor_of, (added, logs, call.operands.get("start"), call.operands["joined"]))
    arguments = JoinSegmentsArguments._make((*tensors, segments, values))
    builder.launch("the joined state", JoinSegments(), chains * ceil_div(values, JoinSegments.block_values), arguments)
    return on_any_gpu(builder, call)
