"""Plans the two operations that link the slices of a sequence. Their callers have checked the tensors."""

from ssdnumba.dtypes import FLOAT32
from ssdnumba.kernels.variants import JoinSlices, JoinSlicesArguments, SumLogDecays, SumLogDecaysArguments
from ssdnumba.layout import Layouts
from ssdnumba.plan.backend import cpu_plan
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import tensor_of
from ssdnumba.plan.plan import Plan, Results
from ssdnumba.plan.records import steps_of
from ssdnumba.plan.row_sums import add_rows
from ssdnumba.problem import Options, scan_problem
from ssdnumba.runtime.driver import Gpu
from ssdnumba.tiles.sizes import WARP, ceil_div

REASON = "it is the same on every GPU"


def plan_total_decay(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = scan_problem(layouts, options)
    if gpu is None:
        return cpu_plan(problem, {})
    builder, runs = Builder(gpu, layouts, {}), ceil_div(problem.seqlen, SumLogDecays.tokens)
    steps, sums = steps_of(problem, builder.operands), builder.scratch((runs, *layouts["log"].shape), FLOAT32)
    arguments = SumLogDecaysArguments(steps, tensor_of(sums), problem.batch, problem.seqlen, problem.nheads)
    blocks = runs * problem.batch * ceil_div(problem.nheads, WARP)
    builder.launch("each run's log decay", SumLogDecays(), blocks, arguments)
    add_rows(builder, {"log": sums}, runs)
    return builder.finish("portable", REASON)


def plan_join(layouts: Layouts, _: Options, gpu: Gpu | None, reverse: bool) -> Plan:
    slices, chains, values = layouts["added"].shape
    results: Results = {"joined": ((chains, values), layouts["added"].dtype)}
    if gpu is None:
        return Plan("cpu", "the states are on the CPU", results=results)
    builder = Builder(gpu, layouts, results)
    added, logs = builder.operands["added"], builder.operands["logs"]
    if reverse:
        added, logs = added.flipped(), logs.flipped()
    tensors = map(tensor_of, (added, logs, builder.operands.get("start"), builder.operands["joined"]))
    arguments = JoinSlicesArguments._make((*tensors, slices, values))
    builder.launch("the joined state", JoinSlices(), chains * ceil_div(values, JoinSlices.block_values), arguments)
    return builder.finish("portable", REASON)
