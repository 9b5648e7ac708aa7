"""Plans a call that overwrites some of its inputs."""

from collections.abc import Callable
from dataclasses import replace

from ssdnumba.layout import Layouts, dense_strides
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operand
from ssdnumba.plan.plan import Plan
from ssdnumba.problem import Options
from ssdnumba.runtime.driver import Gpu

Planner = Callable[[Layouts, Options, Gpu | None], Plan]


def given(name: str) -> str:
    """The name of the caller's tensor, while `name` is our copy."""
    return f"given {name}"


def with_copied_inputs(
    planner: Planner, layouts: Layouts, options: Options, gpu: Gpu, names: tuple[str, ...]
) -> tuple[Plan, dict[str, int]]:
    """Blocks may still read what others would overwrite. Returns each copy's place in the workspace too."""
    dense = {name: layouts[name]._replace(strides=dense_strides(layouts[name].shape), misalignment=0) for name in names}
    plan, builder, places = planner(layouts | dense, options, gpu), Builder(gpu, {}, {}), {}
    builder.workspace_bytes = plan.workspace_bytes
    for name in names:
        target = builder.scratch(layouts[name].shape, layouts[name].dtype)
        copy(builder, f"copy of {name}, which the call overwrites", Operand.of(given(name), layouts[name]), target)
        places[name] = int(target.address)
    return replace(plan, steps=(*builder.steps, *plan.steps), workspace_bytes=builder.workspace_bytes), places
