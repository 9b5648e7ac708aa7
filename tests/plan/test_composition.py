"""A new operation needs only a specification and a planner, which may contain other plans."""

import ssdnumba
from ssdnumba.dtypes import BFLOAT16
from ssdnumba.ops.scan import spec
from ssdnumba.ops.scan.plan import SSD
from ssdnumba.plan.catalogue import example
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_call
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import OpSpec
from tests.harness import assert_same_bits, every_backend, run
from tests.ops.scan.hard_inputs import sample


def plan_twice(builder, call):
    """Scans the scan's output."""
    between = builder.scratch(call.operands["x"].shape, call.operands["x"].dtype)
    SSD.plan_into(builder, call.options._asdict(), **call.operands | {"out": between})
    return SSD.plan_into(builder, call.options._asdict(), **call.operands | {"x": between})


TWICE = Operation(OpSpec("twice", spec.INPUTS, (spec.OUT,), spec.Options, spec.FORWARD.derived), plan_twice)


@every_backend
def test_a_plan_of_plans_gives_the_calls_in_turn(backend):
    inputs = sample(300)
    want = run(
        ssdnumba.ssd, backend, inputs | {"x": run(ssdnumba.ssd, backend, inputs, dt_softplus=True)[0]}, dt_softplus=True
    )[0]
    assert_same_bits(run(lambda **arguments: run_call(TWICE, arguments), backend, inputs, dt_softplus=True), want)


def test_the_second_plan_reuses_the_workspace_of_the_first():
    sizes = {"batch": 1, "seqlen": 2**16, "nheads": 2, "headdim": 64, "ngroups": 1, "dstate": 128}
    call, gpu = example(SSD, sizes, BFLOAT16), Gpu("H100", (9, 0), 132)
    once, twice = (operation.plan(call.layouts, call.options, gpu) for operation in (SSD, TWICE))
    assert once.workspace_bytes > 2**20
    assert len(twice.launches) == 2 * len(once.launches)
    assert twice.workspace_bytes == once.workspace_bytes + 2**16 * 2 * 64 * 2
