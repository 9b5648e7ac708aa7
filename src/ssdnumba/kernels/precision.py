"""Where a 16-bit operand is not enough, and what the sweeps of both backends do about it. No Numba here."""

from typing import NamedTuple

from ssdnumba.runtime.language import BF16, F16, Element, Kernel, device
from ssdnumba.tiles.sizes import TILE

NO_TILE = 2**31 - 1


class Rounding(Kernel):
    """A kernel that rounds the operands of its products to `element`."""

    element: Element
    reverse: bool = False

    @property
    def defers_decay(self) -> bool:
        """See `tiles.decay.deferred_log`."""
        return self.reverse and self.element == F16

    @property
    def refines(self) -> bool:
        """Whether some tiles repeat each product with the remainder: what rounding took from its operand.

        Few outputs do not average their errors, and one bfloat16 rounding can use up the whole bound on y.
        """
        return self.element == BF16 and not self.reverse


class Refinement(NamedTuple):
    """Which tiles are refined: those of a sequence with too few tokens."""

    enough_tokens: int
    by_tile: int  # judge each tile as a sequence of its own, so that a cut between tiles changes no bit

    @device
    def first_tile(self, length: int) -> int:
        """All later tiles are refined too."""
        if length >= self.enough_tokens and not self.by_tile:
            return NO_TILE
        return 0 if self.enough_tokens > TILE else (length - self.enough_tokens + TILE) // TILE
