"""Arithmetic and conversions that Python has no operator for."""

from ssdnumba.dsl.language import Double, Element
from ssdnumba.dsl.ptx.inline import instruction, libdevice


@instruction("ex2.approx.ftz.f32 <result>, <value>;", pure=True)
def exp2(value: float) -> float: ...


@instruction("sin.approx.ftz.f32 <result>, <radians>;", pure=True)
def sin(radians: float) -> float: ...


@instruction("cos.approx.ftz.f32 <result>, <radians>;", pure=True)
def cos(radians: float) -> float: ...


@libdevice("__nv_exp")
def exp(value: Double) -> Double: ...


@libdevice("__nv_fabsf")
def fabs(value: float) -> float: ...


@instruction("rsqrt.approx.f32 <result>, <value>;", pure=True)
def rsqrt(value: float) -> float: ...


@instruction("rcp.approx.ftz.f32 <result>, <value>;", pure=True)
def reciprocal(value: float) -> float: ...


@instruction("cvt.rni.f32.f32 <result>, <value>;", pure=True)
def nearest_integer(value: float) -> float: ...


@instruction("max.f32 <result>, <first>, <second>;", pure=True)
def larger(first: float, second: float) -> float:
    """It skips a NaN."""


@instruction("max.NaN.f32 <result>, <value>, <bound>;", pure=True)
def at_least(value: float, bound: float) -> float:
    """Unlike `max`, this keeps a NaN."""


@instruction("min.NaN.f32 <result>, <value>, <bound>;", pure=True)
def at_most(value: float, bound: float) -> float: ...


@instruction("mov.b32 <result>, <bits>;", pure=True)
def float_from_bits(bits: int) -> float: ...


@instruction("mov.b32 <result>, <value>;", pure=True)
def bits_of(value: float) -> int: ...


@instruction("cvt.rn.<element.ptx>x2.f32 <result>, <high>, <low>;", pure=True)
def pack(element: Element, low: float, high: float) -> int:
    """Round two floats to a 16-bit type, in one word."""


@instruction("{ .reg .b16 a, b; mov.b32 {a, b}, <pair>; cvt.f32.f16 <result>, a; }", pure=True)
def low_float16(pair: int) -> float: ...


@instruction("{ .reg .b16 a, b; mov.b32 {a, b}, <pair>; cvt.f32.f16 <result>, b; }", pure=True)
def high_float16(pair: int) -> float: ...


@instruction("mov.b32 <result>, <value>;")
def opaque(value: int) -> int:
    """The same value, which the compiler cannot trace. What follows from it is not hoisted or shared."""
