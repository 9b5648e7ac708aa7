"""What the kernels of both backends do about float16's narrow range. No Numba here."""

from ssdnumba.dsl.language import F16, Element, Kernel


class Rounding(Kernel):
    """A kernel that rounds the operands of its products to `element`."""

    element: Element
    reverse: bool = False

    @property
    def is_float16(self) -> bool:
        return self.element == F16

    @property
    def carries_float16_gradient(self) -> bool:
        """Its state then gets a unit (`units.py`), and a decay that waits (`decay.deferred_log`)."""
        return self.reverse and self.is_float16
