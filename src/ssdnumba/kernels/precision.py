"""Where a 16-bit operand is not enough, and what the sweeps of both backends do about it. No Numba here."""

from ssdnumba.runtime.language import F16, Element, Kernel


class Rounding(Kernel):
    """A kernel that rounds the operands of its products to `element`."""

    element: Element
    reverse: bool = False

    @property
    def defers_decay(self) -> bool:
        """See `tiles.decay.deferred_log`."""
        return self.reverse and self.element == F16
