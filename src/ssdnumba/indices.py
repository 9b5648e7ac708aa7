"""Checks the values of offsets and state indices, wherever the host can see them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdnumba.errors import ArgumentError
from ssdnumba.layout import Layouts

Integers = NDArray[Any]


def _check_offsets(offsets: Integers, seqlen: int) -> None:
    if offsets[0] != 0:
        raise ArgumentError(f"cu_seqlens starts at {offsets[0]}; 0 is needed")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0]
        raise ArgumentError(
            f"cu_seqlens falls from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; it must not decrease"
        )
    if offsets[-1] > seqlen:
        raise ArgumentError(f"cu_seqlens ends at {offsets[-1]}, but x has only {seqlen} tokens")


def _check_rows(name: str, rows: Integers, pool_name: str, layouts: Layouts) -> None:
    if pool_name in layouts and rows.size and rows.max() >= (pool := layouts[pool_name].shape[0]):
        raise ArgumentError(f"{name} holds {rows.max()}, but {pool_name} has only {pool} rows")


def check_indices(values: dict[str, Integers], layouts: Layouts, one_pool: bool) -> None:
    """`one_pool` says that the initial and the final state are the same tensor."""
    if "cu_seqlens" in values:
        _check_offsets(values["cu_seqlens"], layouts["x"].shape[1])
    written, read = values.get("state_indices"), values.get("initial_state_indices")
    if written is not None:
        _check_rows("state_indices", written, "state" if "state" in layouts else "final_state", layouts)
        if "initial_state_indices" not in layouts:
            _check_rows("state_indices", written, "initial_state", layouts)
        rows, counts = np.unique(written[written >= 0], return_counts=True)
        if (counts > 1).any():
            raise ArgumentError(f"state_indices holds {rows[counts > 1][0]} more than once; distinct rows are needed")
    if read is None:
        return
    _check_rows("initial_state_indices", read, "initial_state", layouts)
    if "state_indices" not in layouts:
        written = np.arange(len(read))
    if one_pool and written is not None:
        clashes = (read >= 0) & (written >= 0) & (read != written) & np.isin(read, written)
        if clashes.any():
            raise ArgumentError(
                f"initial_state_indices reads row {read[clashes][0]}, which another sequence writes in the same pool"
            )
