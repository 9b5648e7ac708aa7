"""What the compiler makes of the kernels. It needs no GPU."""

import itertools
import re

import pytest

from ssdnumba.dsl import compiler
from ssdnumba.dsl.language import BF16, F16, F32
from ssdnumba.dtypes import BFLOAT16, FLOAT16
from ssdnumba.ops.decode.kernels.config import BufferedStep, Decode
from ssdnumba.ops.rmsnorm.kernels.config import NORM_FIRST, Norm
from ssdnumba.ops.scan.kernels.config import GradDt
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ConvolvingChunkScan, RotatingChunkScan
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC, GradQK
from ssdnumba.ops.scan.kernels.portable.config import Portable, PortableChunkScan, PortableGradBC
from ssdnumba.plan.catalogue import Model, kernels_for
from ssdnumba.plan.operation import HOPPER
from tests import sass

pytestmark = pytest.mark.compiler

# The most that one block may have, from the CUDA programming guide.
SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}


def every_variant(capability):
    sizes = itertools.product((BFLOAT16, FLOAT16), ((64, 64), (64, 128), (64, 192), (64, 256), (80, 128)))
    found = (
        kernels_for(Model(dtype, *size, backward=True, chunked=True, mamba3=True), capability) for dtype, size in sizes
    )
    return list(dict.fromkeys(itertools.chain(*found)))


EVERY_VARIANT = every_variant(HOPPER)
# A chunk scan takes seconds to build, so `make test` has one for each option and width. `make stress` has them all.
SOME_CHUNK_SCANS = [
    ChunkScan(BF16, 128, 2),
    ChunkScan(BF16, 128, 1, time_fastest=True),
    ChunkScan(F16, 128, 2, time_fastest=True, gated=True),
    ChunkScan(BF16, 64, 2, time_fastest=True, time_fastest_output=True),
    ChunkScan(BF16, 256, 1, gated=True),
    ChunkScan(BF16, 128, 2, gated=True, saves_states=True),
    ChunkScan(BF16, 128, 2, gated=True, mixes_heads=True, saves_states=True),
    ChunkScan(F16, 128, 2, mixes_heads=True, takes_snapshots=True),
    ChunkScan(BF16, 128, 2, mixes_heads=True, reverse=True, saves_states=True),
    ConvolvingChunkScan(BF16, 128, 1, saves_states=True),
    ChunkScan(F16, 192, 1, saves_states=True),
    ChunkScan(F16, 256, 1, reverse=True, saves_states=True),
    ChunkScan(BF16, 128, 2, saves_states=True, makes_output=False),
    ChunkScan(BF16, 128, 2, reverse=True, saves_states=True),
    ChunkScan(F16, 128, 1, reverse=True, saves_states=True),
    RotatingChunkScan(BF16, 128, 1, gated=True, saves_states=True),
]
OTHER_KERNELS = [v for v in EVERY_VARIANT if not isinstance(v, ChunkScan) and "'f16'" not in repr(v)]
# Of the norms that split a group, those that need the most registers.
SOME_VARIANTS = SOME_CHUNK_SCANS + [
    v for v in OTHER_KERNELS if not (isinstance(v, Norm) and v.split) or (v.biased and v.gate == NORM_FIRST)
]


def short_name(value):
    return re.sub(r"Element\(ptx='(\w+)'.*?\)|, \w+=False|=True", r"\1", repr(value))


def expected_products(kernel):
    """The wgmma instructions in each main loop. One sums over 16 values."""
    if isinstance(kernel, GradQK):
        return {4 + 4 + 2}  # V, G, and half a chunk of W
    if isinstance(kernel, GradBC):
        halves = 2 * kernel.dstate_tiles  # of a gradient. The pairs within the chunks take four products
        return {4 * (2 * halves + 1), 4 * 4, 4 * halves}
    over_dstate, over_chunk = kernel.dstate // 16, 4
    if not kernel.makes_output:
        return {over_chunk}
    if kernel.takes_snapshots:  # their loop lies inside the one that updates the state
        return {over_chunk, over_dstate}
    return {over_chunk, over_dstate, over_dstate + (1 if kernel.mixes_heads else 2) * over_chunk}


def check(kernel, capability, folder):
    binary = compiler.build(kernel, capability)
    code = sass.disassemble(binary.cubin, folder)
    assert kernel.shared_bytes <= SHARED_KIB[capability] * 1024
    if isinstance(kernel, ChunkScan | GradBC):
        assert not re.search(r"C75\d\d", binary.log), "ptxas serialised the products or ignored setmaxnreg"
        assert f"Used {kernel.launch_registers} registers" in binary.log  # or setmaxnreg would wait for ever
        assert sass.opcodes(code)["UTMALDG"]
        loops = sass.main_loops(code, "HGMMA")
        assert {loop["HGMMA"] for loop in loops} == expected_products(kernel)
        assert not any(loop["LDL"] or loop["STL"] for loop in loops), "a main loop spills"
        assert not sass.touches_of_operands_in_flight(code)
    elif isinstance(kernel, Portable):
        assert sass.opcodes(code)["HMMA"]
    elif isinstance(kernel, BufferedStep):  # it trades a few spills for more blocks, but its state stays in registers
        assert int(re.search(r"(\d+) bytes stack frame", binary.log)[1]) < 4 * kernel.state_words.count
    else:
        assert " 0 bytes stack frame" in binary.log


MAIN_KERNELS = [
    *SOME_CHUNK_SCANS[:1],
    *SOME_CHUNK_SCANS[-3:-1],
    GradBC(BF16, 128),
    PortableChunkScan(BF16),
    GradDt(starts_early=True),
    Decode(F32, True, True),
]


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(kernel, marks=[pytest.mark.main_kernels] * (kernel in MAIN_KERNELS)) for kernel in SOME_VARIANTS],
    ids=short_name,
)
def test_on_hopper(kernel, tmp_path):
    assert kernel in EVERY_VARIANT
    check(kernel, HOPPER, tmp_path)


@pytest.mark.other_gpus
@pytest.mark.parametrize("capability", sorted(SHARED_KIB.keys() - {HOPPER}), ids=compiler.architecture)
@pytest.mark.parametrize(
    "kernel", [PortableChunkScan(BF16), PortableChunkScan(F32), PortableGradBC(F16, 128)], ids=short_name
)
def test_on_other_gpus(kernel, capability, tmp_path):
    check(kernel, capability, tmp_path)


def test_every_variant_fits_its_gpu():
    for kernel in EVERY_VARIANT:
        capability = HOPPER if isinstance(kernel, ChunkScan | GradBC) else (8, 6)
        assert kernel.shared_bytes <= SHARED_KIB[capability] * 1024
        assert not isinstance(kernel, ChunkScan) or kernel.stages >= 2
