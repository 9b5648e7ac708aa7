"""Passes two floats from one block to a later one, in memory that nobody has cleared.

A letter is 16 bytes that move as one: the floats and a stamp of 64 bits. So it needs no fence, and no counter that a
launch of its own would have to zero. Its reader wipes the stamp, which therefore stands nowhere between two launches.
"""

from ssdnumba.dsl.language import Pointer, device
from ssdnumba.dsl.ptx.arithmetic import bits_of
from ssdnumba.dsl.ptx.inline import instruction
from ssdnumba.dsl.ptx.memory import FloatQuad, Quad

# Signalling NaNs, which no arithmetic gives.
STAMP_LOW, STAMP_HIGH = 0x7F9B_3C5D, 0x7FA6_E21B

_DECLARE = ".reg .pred p; setp.ne.b32 p, <wanted>, 0; .reg .b128 whole; .reg .b64 low, high; .reg .b32 a, b, c, d;"
_JOIN = "mov.b64 low, {a, b}; mov.b64 high, {c, d}; mov.b128 whole, {low, high};"
_SPLIT = "mov.b128 {low, high}, whole; mov.b64 {a, b}, low; mov.b64 {c, d}, high;"


@instruction(
    f"{{ {_DECLARE} mov.v4.b32 {{a, b, c, d}}, <words>; {_JOIN} @p st.relaxed.gpu.global.b128 [<address>], whole; }}"
)
def _store_if(wanted: int, address: Pointer, words: Quad) -> None: ...


@instruction(
    f"{{ {_DECLARE} mov.v4.b32 {{a, b, c, d}}, {{0, 0, {STAMP_LOW}, {STAMP_HIGH}}}; {_JOIN}"
    f" @p ld.relaxed.gpu.global.b128 whole, [<address>]; {_SPLIT} mov.v4.b32 <result>, {{a, b, c, d}}; }}"
)
def look_for_letter(wanted: int, address: Pointer) -> FloatQuad:
    """One that is not wanted has arrived, and holds zeros."""


@device
def has_arrived(letter: FloatQuad) -> bool:
    return (bits_of(letter[2]) == STAMP_LOW) & (bits_of(letter[3]) == STAMP_HIGH)


@device
def post_letter(wanted: bool, address: Pointer, first: float, second: float) -> None:
    _store_if(wanted, address, (bits_of(first), bits_of(second), STAMP_LOW, STAMP_HIGH))


@device
def wipe_letter(wanted: bool, address: Pointer) -> None:
    _store_if(wanted, address, (0, 0, 0, 0))
