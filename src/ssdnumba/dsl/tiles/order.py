"""How a 16-bit or 32-bit tile lies in shared memory."""

from dataclasses import dataclass

from ssdnumba.dsl.language import Element, Static


@dataclass(frozen=True)
class Order(Static):
    """The element type, and which of a matrix's axes is dense. Transposing moves no data."""

    element: Element
    row_major: bool

    @property
    def transposed(self) -> "Order":
        return Order(self.element, not self.row_major)

    @property
    def matrix_suffix(self) -> str:
        """For ldmatrix and stmatrix, whose registers hold pairs along a row."""
        return "" if self.row_major else ".trans"

    @property
    def as_left_operand(self) -> int:
        """wgmma's transpose flag. It is 0 when the summed axis is the dense one."""
        return int(not self.row_major)

    @property
    def as_right_operand(self) -> int:
        return int(self.row_major)
