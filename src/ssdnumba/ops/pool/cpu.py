"""What the pool adds to the mixer, on NumPy."""

import numpy as np

from ssdnumba.numerics import Arrays


def copy_rows(arrays: Arrays) -> None:
    source, target = arrays["source"], arrays["target"]
    from_rows, rows = arrays.get("from_rows", np.arange(len(source))), arrays.get("rows", np.arange(len(target)))
    for from_row, row, wanted in zip(from_rows, rows, arrays.get("only_where", rows), strict=True):
        if row >= 0 and wanted >= 0:
            target[row] = source[from_row] if from_row >= 0 else 0
