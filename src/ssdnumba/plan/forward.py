"""Plans `ssd`, its pass for the states alone, and `ssd_chunked`."""

from ssdnumba.layout import Layouts
from ssdnumba.plan import hopper, portable
from ssdnumba.plan.backend import cpu_plan, gpu_backend
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operand, Operands
from ssdnumba.plan.plan import Plan, Results
from ssdnumba.problem import Options, Problem, chunked_problem, scan_problem
from ssdnumba.runtime.driver import Gpu


def _results(problem: Problem, layouts: Layouts) -> Results:
    results: Results = {"out": (layouts["x"].shape, problem.dtype)}
    if problem.options.final_state:
        results["final_state"] = problem.state_shape, problem.state_dtype
    return {name: result for name, result in results.items() if name not in layouts}


def _sweep(builder: Builder, backend: str, problem: Problem, operands: Operands) -> None:
    # TMA cannot describe an empty tensor, and all that is left to do then is to copy states.
    on_hopper = backend == "hopper" and operands["x"].size > 0
    (hopper if on_hopper else portable).plan_sweep(builder, problem, operands)


def _plan_scan(problem: Problem, layouts: Layouts, results: Results, gpu: Gpu | None) -> Plan:
    if gpu is None:
        return cpu_plan(problem, results)
    builder = Builder(gpu, layouts, results)
    backend, reason = gpu_backend(problem, builder.operands, gpu)
    _sweep(builder, backend, problem, builder.operands)
    return builder.finish(backend, reason, problem)


def plan_forward(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = scan_problem(layouts, options)
    return _plan_scan(problem, layouts, _results(problem, layouts), gpu)


def plan_states(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = scan_problem(layouts, options)
    results = {name: result for name, result in _results(problem, layouts).items() if name != "out"}
    return _plan_scan(problem, layouts, results, gpu)


def _by_token(chunked: Operand) -> Operand | None:
    """From (batch, head [, channel], chunk, token of the chunk) to `ssd`'s axes, if the strides allow it."""
    merged = chunked.merged(len(chunked.shape) - 2)
    return merged and merged.permuted(0, len(merged.shape) - 1, *range(1, len(merged.shape) - 1))


def plan_chunked(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = chunked_problem(layouts, options)
    if gpu is None:
        return cpu_plan(problem, _results(problem, layouts))
    builder = Builder(gpu, layouts, _results(problem, layouts))
    backend, reason = gpu_backend(problem, builder.operands, gpu)
    operands, renamed = dict(builder.operands), {"delta": "dt", "delta_a": "log_decay"}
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
    _sweep(builder, backend, problem, operands)
    if dense_out is not out:
        copy(builder, f"copy of y to strides {out.strides}", dense_out, out)
    return builder.finish(backend, reason, problem)
