"""What programs, scripts and saved graphs may rely on. `released_interface.json` only ever grows."""

import argparse
import importlib
import inspect
import json
import math
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ssdnumba

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())


@pytest.mark.parametrize(("name", "released"), RELEASED["signatures"].items(), ids=RELEASED["signatures"])
def test_a_function_gains_only_trailing_arguments_with_defaults(name, released):
    before = inspect.signature(eval(f"lambda {released[1:-1]}: None", {"inf": math.inf})).parameters
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert {key: now[key].replace(annotation=inspect.Parameter.empty) for key in before} == before
    by_position = [key for key, parameter in before.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    assert list(now)[: len(by_position)] == by_position
    assert all(now[key].default is not inspect.Parameter.empty for key in now.keys() - before.keys())


@pytest.mark.parametrize(("name", "released"), RELEASED["schemas"].items(), ids=RELEASED["schemas"])
def test_so_does_an_operator(name, released):
    arguments, _, returns = released.rpartition(") -> ")
    schema = str(getattr(torch.ops.ssdnumba, name).default._schema)
    assert schema.startswith(arguments) and schema.endswith(returns)
    assert torch._C.parse_schema(schema).is_backward_compatible_with(torch._C.parse_schema(released))


def test_every_operator_is_pinned():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("ssdnumba::")}
    assert registered == {f"ssdnumba::{name}" for name in RELEASED["schemas"]}


@pytest.mark.parametrize(("command", "released"), RELEASED["flags"].items(), ids=RELEASED["flags"])
def test_flags_keep_their_names_and_defaults(command, released):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"ssdnumba.cli.{command}").add_arguments(parser)
    defaults = json.loads(json.dumps(vars(parser.parse_args([]))))
    assert {name: defaults[name] for name in released} == released
    assert all(f"--{name} " in parser.format_help() for name in released)


@pytest.mark.parametrize("variable", ["SSDNUMBA_CACHE_DIR", "SSDNUMBA_CHECK"])
def test_an_environment_variable_is_still_read(variable):
    sources = Path(ssdnumba.__file__).parent.rglob("*.py")
    assert any(f'os.environ.get("{variable}")' in source.read_text() for source in sources)


def test_explain_and_its_plan():
    x = np.ones((1, 2, 3, 4), np.float32)
    by_position = ssdnumba.explain(x, x[..., 0], x[0, 0, :, 0], x, x, return_final_state=False)
    plan = ssdnumba.explain(C=x, B=x, A=x[0, 0, :, 0], dt=x[..., 0], x=x, return_final_state=False)
    assert isinstance(plan, ssdnumba.Plan) and plan == by_position
    assert (plan.backend, plan.reason, plan.kernels, plan.workspace_bytes) == ("cpu", "x is on the CPU", [], 0)
    assert (plan.results, plan.problem.headdim) == ({"out": (x.shape, x.dtype)}, 4)


def test_the_errors():
    kinds = {"ArgumentError": ValueError, "ArgumentTypeError": TypeError, "PlatformError": RuntimeError}
    for name, kind in kinds.items():
        assert {kind, ssdnumba.SSDError} <= set(getattr(ssdnumba, name).__mro__)
