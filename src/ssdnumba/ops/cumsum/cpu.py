"""`cumsum` on NumPy."""

from ssdnumba.dtypes import FLOAT64
from ssdnumba.numerics import Arrays


def running_sums(arrays: Arrays) -> None:
    arrays["out"][...] = arrays["a"].cumsum(-1, dtype=FLOAT64)
