"""Registers four at a time, as instructions of 16 bytes take them."""

from typing import TypeVar

from ssdnumba.dsl.language import Count, device
from ssdnumba.dsl.ptx.arithmetic import bits_of
from ssdnumba.dsl.ptx.memory import FloatQuad, Quad
from ssdnumba.dsl.ptx.registers import Registers

QUAD = Count(4)

Value = TypeVar("Value")


@device
def quad_of(registers: Registers[Value], index: int) -> tuple[Value, Value, Value, Value]:
    return registers[4 * index], registers[4 * index + 1], registers[4 * index + 2], registers[4 * index + 3]


@device
def set_quad(registers: Registers[Value], index: int, quad: tuple[Value, Value, Value, Value]) -> None:
    registers[4 * index], registers[4 * index + 1], registers[4 * index + 2], registers[4 * index + 3] = quad


@device
def bits_of_quad(quad: FloatQuad) -> Quad:
    return bits_of(quad[0]), bits_of(quad[1]), bits_of(quad[2]), bits_of(quad[3])
