"""numba.cuda's names, for what it has a name for. Device code imports this module as `cuda`.

Numba's own lowerings of them need its NumPy contexts, which would add seconds to every build.
"""

from ssdnumba.dsl.language import Double, Namespace, SpecialRegister
from ssdnumba.dsl.ptx.inline import Shuffle, by_type_of_value, instruction

ALL_LANES = -1  # as a mask


class _Dim3(Namespace):
    """Grids and blocks have one axis."""

    def __init__(self, register: str) -> None:
        self.x = _special(f"%{register}.x")


def _special(register: str) -> int:
    def read() -> int: ...

    return SpecialRegister(instruction(f"mov.u32 <result>, {register};", pure=True)(read))


threadIdx, blockIdx, blockDim, gridDim = _Dim3("tid"), _Dim3("ctaid"), _Dim3("ntid"), _Dim3("nctaid")
laneid = _special("%laneid")


@instruction("bar.sync 0;")
def syncthreads() -> None: ...


@instruction("bar.warp.sync 0xffffffff;")
def syncwarp() -> None: ...


@instruction("{ .reg .pred p; setp.ne.b32 p, <predicate>, 0; vote.sync.ballot.b32 <result>, p, <mask>; }")
def ballot_sync(mask: int, predicate: int) -> int: ...


@instruction("popc.b32 <result>, <bits>;", pure=True)
def popc(bits: int) -> int: ...


@instruction("fma.rn.f32 <result>, <a>, <b>, <c>;", pure=True)
def fma(a: float, b: float, c: float) -> float:
    """Spelled out where two variants must round alike, whatever the compiler would fuse."""


@instruction("{ .reg .pred p; setp.ne.b32 p, <predicate>, 0; selp.f32 <result>, <a>, <b>, p; }")
def selp(predicate: int, a: float, b: float) -> float:
    """For a conditional expression LLVM may branch, or index registers at run time, which puts them in memory."""


def _shuffle(mode: str, clamp: int) -> Shuffle:
    def of_word(mask: int, value: int, lane: int) -> int: ...
    def of_float(mask: int, value: float, lane: int) -> float: ...
    def of_double(mask: int, value: Double, lane: int) -> Double: ...

    def text(target: str, source: str) -> str:
        return f"shfl.sync.{mode}.b32 {target}, {source}, <lane>, {clamp}, <mask>;"

    whole = instruction(text("<result>", "<value>"))
    both = f"{text('a', 'a')} {text('b', 'b')}"
    halves = f"{{ .reg .b32 a, b; mov.b64 {{a, b}}, <value>; {both} mov.b64 <result>, {{a, b}}; }}"
    return by_type_of_value(whole(of_word), whole(of_float), instruction(halves)(of_double))


shfl_sync, shfl_xor_sync, shfl_up_sync = _shuffle("idx", 31), _shuffle("bfly", 31), _shuffle("up", 0)
