"""Loads and stores. An `int` address is in shared memory, a `Pointer` in global memory."""

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from ssdnumba.dsl.language import Double, Long, Pointer, Static
from ssdnumba.dsl.numba_bridge import Typed, intrinsic, types
from ssdnumba.dsl.ptx.inline import instruction

Quad = tuple[int, int, int, int]
FloatPair = tuple[float, float]
FloatQuad = tuple[float, float, float, float]

if TYPE_CHECKING:

    def shared_memory() -> int: ...

else:

    @intrinsic
    def shared_memory(_: Any) -> Typed:
        """The address of the block's dynamic shared memory, aligned for the 128-byte swizzle."""

        def generate(context: Any, builder: Any, *_: Any) -> Any:
            name = "dynamic_shared"
            if name not in builder.module.globals:
                variable = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), name, addrspace=3)
                variable.linkage, variable.align = "external", 1024
            return builder.ptrtoint(builder.module.globals[name], ir.IntType(32))

        return types.int32(), generate


@instruction("ld.shared.b32 <result>, [<address>];")
def shared_word(address: int) -> int: ...


@instruction("ld.shared.u16 <result>, [<address>];")
def shared_half(address: int) -> int: ...


@instruction("ld.shared.v4.b32 <result>, [<address>];")
def shared_quad(address: int) -> Quad: ...


@instruction("ld.shared.f32 <result>, [<address>];")
def shared_float(address: int) -> float: ...


@instruction("ld.shared.v2.f32 <result>, [<address>];")
def shared_float_pair(address: int) -> FloatPair: ...


@instruction("ld.shared.v4.f32 <result>, [<address>];")
def shared_float_quad(address: int) -> FloatQuad: ...


@instruction("st.shared.b32 [<address>], <value>;")
def set_shared_word(address: int, value: int) -> None: ...


@instruction("st.shared.v4.b32 [<address>], <values>;")
def set_shared_quad(address: int, values: Quad) -> None: ...


@instruction("st.shared.f32 [<address>], <value>;")
def set_shared_float(address: int, value: float) -> None: ...


@instruction("st.shared.v2.f32 [<address>], <values>;")
def set_shared_float_pair(address: int, values: FloatPair) -> None: ...


@instruction("st.shared.v4.f32 [<address>], <values>;")
def set_shared_float_quad(address: int, values: FloatQuad) -> None: ...


@instruction("ldmatrix.sync.aligned.m8n8.x4<order.matrix_suffix>.shared.b16 <result>, [<address>];")
def load_matrices(order: Static, address: int) -> Quad:
    """Four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row."""


@instruction("stmatrix.sync.aligned.m8n8.x4<order.matrix_suffix>.shared.b16 [<address>], <values>;")
def store_matrices(order: Static, address: int, values: Quad) -> None: ...


_IF = ".reg .pred p; setp.ne.b32 p, <wanted>, 0;"


@instruction(f"{{ {_IF} mov.b32 <result>, 0; @p ld.global.u16 <result>, [<address>]; }}")
def global_half_if(wanted: int, address: Pointer) -> int:
    """Or 0. It is predicated, so that a run of these stays one block and its loads overlap."""


@instruction(f"{{ {_IF} mov.b32 <result>, 0; @p ld.global.b32 <result>, [<address>]; }}")
def global_word_if(wanted: int, address: Pointer) -> int: ...


@instruction(f"{{ {_IF} mov.b32 <result>, 0; @p ld.global.f32 <result>, [<address>]; }}")
def global_float_if(wanted: int, address: Pointer) -> float: ...


def _load_vector_if(words: int, hints: str = "") -> str:
    vector, zeros = f"v{words}.b32", ", ".join("0" * words)
    load = f"mov.{vector} q, {{{zeros}}}; @p ld.global{hints}.{vector} q, [<address>]; mov.{vector} <result>, q;"
    return f"{{ {_IF} .reg .v{words} .b32 q; {load} }}"


@instruction(_load_vector_if(4))
def global_float_quad_if(wanted: int, address: Pointer) -> FloatQuad: ...


@instruction(_load_vector_if(2))
def global_float_pair_if(wanted: int, address: Pointer) -> FloatPair: ...


@instruction(_load_vector_if(2, ".L2::256B"))
def global_float_pair_of_row_if(wanted: int, address: Pointer) -> FloatPair:
    """L2 fetches 256 bytes around it at once, which the neighbours are about to ask for."""


@instruction(_load_vector_if(4, ".cs.L2::256B"))
def global_float_quad_once_if(wanted: int, address: Pointer) -> FloatQuad:
    """The same, for what is not read again. The caches drop it first."""


@instruction("ld.global.b32 <result>, [<address>];")
def global_word(address: Pointer) -> int: ...


@instruction("ld.relaxed.gpu.global.b32 <result>, [<address>];")
def global_word_from_l2(address: Pointer) -> int:
    """It leaves nothing in L1 that a later load could find out of date."""


@instruction("ld.global.b64 <result>, [<address>];")
def global_long(address: Pointer) -> Long: ...


@instruction("ld.global.v4.b32 <result>, [<address>];")
def global_quad(address: Pointer) -> Quad: ...


@instruction("ld.global.f32 <result>, [<address>];")
def global_float(address: Pointer) -> float: ...


@instruction("ld.global.f64 <result>, [<address>];")
def global_double(address: Pointer) -> Double: ...


@instruction("ld.global.v2.f32 <result>, [<address>];")
def global_float_pair(address: Pointer) -> FloatPair: ...


@instruction("ld.global.v4.f32 <result>, [<address>];")
def global_float_quad(address: Pointer) -> FloatQuad: ...


@instruction(f"{{ {_IF} @p st.shared.f32 [<address>], <value>; }}")
def set_shared_float_if(wanted: int, address: int, value: float) -> None: ...


@instruction(f"{{ {_IF} @p st.global.b16 [<address>], <value>; }}")
def set_global_half_if(wanted: int, address: Pointer, value: int) -> None: ...


@instruction(f"{{ {_IF} @p st.global.b32 [<address>], <value>; }}")
def set_global_word_if(wanted: int, address: Pointer, value: int) -> None: ...


@instruction("st.global.b32 [<address>], <value>;")
def set_global_word(address: Pointer, value: int) -> None: ...


@instruction("st.global.v4.b32 [<address>], <values>;")
def set_global_quad(address: Pointer, values: Quad) -> None: ...


@instruction("st.global.f32 [<address>], <value>;")
def set_global_float(address: Pointer, value: float) -> None: ...


@instruction("st.global.f64 [<address>], <value>;")
def set_global_double(address: Pointer, value: Double) -> None: ...


@instruction("st.global.v2.f32 [<address>], <values>;")
def set_global_float_pair(address: Pointer, values: FloatPair) -> None: ...


@instruction("st.global.v4.f32 [<address>], <values>;")
def set_global_float_quad(address: Pointer, values: FloatQuad) -> None: ...


@instruction(f"{{ {_IF} @p st.global.v2.f32 [<address>], <values>; }}")
def set_global_float_pair_if(wanted: int, address: Pointer, values: FloatPair) -> None: ...


@instruction(f"{{ {_IF} @p st.global.v4.f32 [<address>], <values>; }}")
def set_global_float_quad_if(wanted: int, address: Pointer, values: FloatQuad) -> None: ...


@instruction("prefetch.global.L2 [<address>];")
def prefetch(address: Pointer) -> None: ...


@instruction("cp.async.cg.shared.global [<target>], [<source>], 16, <size>;")
def start_copy(target: int, source: Pointer, size: int) -> None:
    """Copy `size` bytes, and fill the rest of 16 with zeros. With 0 it reads nothing, wherever `source` points."""


@instruction("cp.async.wait_all;")
def wait_for_copies() -> None: ...
