"""Plans a call whose `out` shares memory with an input."""

from collections.abc import Callable
from dataclasses import replace

from ssdnumba.layout import Layouts
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operand
from ssdnumba.plan.plan import Plan
from ssdnumba.problem import Options
from ssdnumba.runtime.driver import Gpu

GIVEN_OUT = "given out"  # the name of the caller's buffer, while "out" is ours

Planner = Callable[[Layouts, Options, Gpu | None], Plan]


def with_staged_output(planner: Planner, layouts: Layouts, options: Options, gpu: Gpu) -> Plan:
    """Blocks may still read what others would overwrite, so the result goes to a buffer of its own first."""
    plan = planner({name: layout for name, layout in layouts.items() if name != "out"}, options, gpu)
    builder = Builder(gpu, {}, plan.results)
    given = Operand.of(GIVEN_OUT, layouts["out"])
    copy(builder, "copy of the result to out, which overlaps an input", builder.operands["out"], given)
    return replace(plan, steps=(*plan.steps, *builder.steps))
