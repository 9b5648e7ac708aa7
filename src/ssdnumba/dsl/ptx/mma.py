"""Tensor-core products: wgmma for a Hopper warpgroup, mma.sync for any warp."""

from ssdnumba.dsl.language import Element, Static
from ssdnumba.dsl.ptx.inline import instruction
from ssdnumba.dsl.ptx.memory import FloatQuad, Quad
from ssdnumba.dsl.ptx.registers import Floats

# The high word of every descriptor: the 128-byte swizzle, and 1024 bytes between groups of 8 rows.
_HIGH_WORD = 1 << 30 | 1024 >> 4
_PRELUDE = f".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, <accumulate>, 0; mov.b64 b, {{<b>, {_HIGH_WORD}}};"
_WGMMA = "wgmma.mma_async.sync.aligned.m64n<total.columns>k16.f32.<b_order.element.ptx>.<b_order.element.ptx> <total>"


@instruction(
    f"{{ {_PRELUDE} mov.b64 a, {{<a>, {_HIGH_WORD}}};"
    f" {_WGMMA}, a, b, p, 1, 1, <a_order.as_left_operand>, <b_order.as_right_operand>; }}"
)
def wgmma_from_shared(total: Floats, a_order: Static, a: int, b_order: Static, b: int, accumulate: int) -> None:
    """total = a b, plus total if `accumulate`. `a` and `b` are the low words of descriptors."""


@instruction(f"{{ {_PRELUDE} {_WGMMA}, <a>, b, p, 1, 1, <b_order.as_right_operand>; }}")
def wgmma_from_registers(total: Floats, a: Quad, b_order: Static, b: int, accumulate: int) -> None: ...


@instruction("wgmma.fence.sync.aligned;")
def wgmma_fence() -> None: ...


@instruction("wgmma.commit_group.sync.aligned;")
def wgmma_commit() -> None: ...


@instruction("wgmma.wait_group.sync.aligned 0;")
def wgmma_wait() -> None: ...


@instruction("wgmma.wait_group.sync.aligned 1;")
def wgmma_wait_for_all_but_one() -> None: ...


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.<element.ptx>.<element.ptx>.f32 <result>, <a>, <b>, <addend>;")
def mma_16x8x16(element: Element, a: Quad, b: tuple[int, int], addend: FloatQuad) -> FloatQuad: ...


@instruction("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 <result>, <a>, <b>, <addend>;")
def mma_tf32(a: Quad, b: tuple[int, int], addend: FloatQuad) -> FloatQuad:
    """16 x 8 x 8. The operands are float32's bits, of which it ignores the lowest 13."""
