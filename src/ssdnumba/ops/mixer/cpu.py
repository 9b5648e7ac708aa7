"""What the mixer adds to its parts, on NumPy."""

import numpy as np

from ssdnumba.dtypes import FLOAT64
from ssdnumba.numerics import Arrays


def rates(arrays: Arrays) -> None:
    arrays["out"][...] = -np.exp(arrays["A_log"].astype(FLOAT64)) * arrays.get("factor", 1)
