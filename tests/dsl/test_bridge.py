"""The bridge to Numba: its errors, and what it leaves behind in the process. It needs no GPU."""

import importlib
import inspect
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import pytest

from ssdnumba.dsl import compiler

pytest.importorskip("numba_cuda")

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Kernel, Pointer, device, unrolled
from ssdnumba.dsl.numba_bridge import pipeline
from ssdnumba.dsl.ptx.memory import set_global_word_if
from ssdnumba.dsl.ptx.registers import words
from ssdnumba.dsl.tiles.quads import QUAD
from ssdnumba.ops.scan.kernels.config import Combine
from tests import sass

pytestmark = pytest.mark.compiler
SM_90 = (9, 0)


class Arguments(NamedTuple):
    target: Pointer


@dataclass(frozen=True)
class Probe(Kernel):
    function: str
    threads = 32

    @property
    def entry(self):
        return f"{__name__}:{self.function}"


@device
def store(target: Pointer):
    for i in unrolled(4):
        set_global_word_if(True, target + 4 * i, i)


@device
def store_further(target: Pointer):
    store(target + 16)


@device
def new_registers():
    return words(QUAD)


def two_paths_to_one_callee(kernel: Probe, args: Arguments):
    store(args.target)
    store_further(args.target)


def unrolled_loop(kernel: Probe, args: Arguments):
    for i in unrolled(4):
        set_global_word_if(True, args.target + 4 * i, i)


def assigned_on_some_paths(kernel: Probe, args: Arguments):
    if args.target & 4:
        first = args.target + 4
    store(args.target)
    if args.target & 4:
        store(first)


@device
def store_at(target: Pointer, offset: int, value: int):
    set_global_word_if(True, target + offset, value)


def by_position(kernel: Probe, args: Arguments):
    store_at(args.target, 4, cuda.threadIdx.x)


def by_keyword(kernel: Probe, args: Arguments):
    store_at(args.target, value=cuda.threadIdx.x, offset=4)


def returned_registers(kernel: Probe, args: Arguments):
    set_global_word_if(True, args.target, new_registers()[0])


def misspelt_field(kernel: Probe, args: Arguments):
    store(args.traget)


def test_nvvm_gets_each_function_once():
    with mock.patch.object(pipeline.nvvm, "compile_ir", wraps=pipeline.nvvm.compile_ir) as spy:
        compiler.build(Probe("two_paths_to_one_callee"), SM_90)
    assert len(spy.call_args.args[0]) == 3


def test_a_variable_keeps_its_slot_when_a_path_skips_its_assignment():
    assert compiler.build(Probe("assigned_on_some_paths"), SM_90).cubin  # NVVM rejects a use that is not dominated


def test_keyword_arguments_give_the_same_code(tmp_path):
    first, second = (
        sass.disassemble(compiler.build(Probe(name), SM_90).cubin, tmp_path) for name in ("by_position", "by_keyword")
    )
    assert first == second


def test_our_names_are_numbas():
    ours = {name for name, value in vars(cuda).items() if name[0].islower() and not inspect.isfunction(value)}
    assert {"threadIdx", "syncthreads", "shfl_up_sync"} <= ours <= set(dir(importlib.import_module("numba.cuda")))


def test_a_function_cannot_return_its_registers():
    with pytest.raises(TypeError, match="new_registers returns registers"):
        compiler.build(Probe("returned_registers"), SM_90)


def test_a_typing_error_shows_its_line():
    with pytest.raises(Exception, match=r"(?s)traget.*test_bridge\.py.*store\(args\.traget\)"):
        compiler.build(Probe("misspelt_field"), SM_90)


_BESIDE_OTHER_NUMBA_CODE = """
import sys
from ssdnumba.ops.scan.kernels.config import Combine
from ssdnumba.dsl import compiler, numba_bridge
from numba import cuda, int32

def theirs():
    _, returned = cuda.compile_ptx(lambda a, b: a * b + 1, (int32, int32), device=True, cc=(9, 0))
    assert str(returned) == "int64"  # ours would keep 32 bits

if sys.argv[1] == "before":
    theirs()
ours = compiler.build(Combine(), (9, 0))
assert ("numba.cuda.np.arraymath" in sys.modules) == (sys.argv[1] == "before")
theirs()
print(ours.log)
"""


@pytest.mark.parametrize("theirs", ["before", "after"])
def test_other_numba_code_in_the_process_keeps_its_own_rules(theirs):
    done = subprocess.run([sys.executable, "-c", _BESIDE_OTHER_NUMBA_CODE, theirs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    registers = next(line for line in compiler.build(Combine(), SM_90).log.splitlines() if "Used" in line)
    assert registers in done.stdout
