"""Checks the values of offsets, indices and counts, wherever the host can see them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdnumba.dtypes import INT64
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import Layouts
from ssdnumba.spec.args import Offsets, Output, Sources
from ssdnumba.spec.op_spec import OpSpec

Integers = NDArray[Any]


def array_of(name: str, indices: Sequence[Any]) -> Integers:
    try:
        array = np.array(indices)
    except ValueError as error:
        raise ArgumentError(f"{name} is a ragged list; integers, or equally long lists of them, are needed") from error
    return array if array.size else array.astype(INT64)


def _check_offsets(name: str, offsets: Integers, leader: str, seqlen: int) -> None:
    if offsets[0] != 0:
        raise ArgumentError(f"{name} starts at {offsets[0]}; 0 is needed")
    if (falls := (offsets[1:] < offsets[:-1]).nonzero()[0]).size:
        at = falls[0]
        raise ArgumentError(
            f"{name} falls from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; it must not decrease"
        )
    if offsets[-1] > seqlen:
        raise ArgumentError(f"{name} ends at {offsets[-1]}, but {leader} has only {seqlen} tokens")


def _check_rows(name: str, rows: Integers, pool: str, size: int, is_written: bool) -> None:
    if rows.size and rows.max() >= size:
        raise ArgumentError(f"{name} holds {rows.max()}, but {pool} has only {size} rows")
    if is_written:
        distinct, counts = np.unique(rows[rows >= 0], return_counts=True)
        if (counts > 1).any():
            raise ArgumentError(f"{name} holds {distinct[counts > 1][0]} more than once; distinct rows are needed")


def _check_in_place(name: str, read: Integers, written: Integers, is_live: Any) -> None:
    clashes = (read >= 0) & is_live & (read != written) & np.isin(read, written)
    if clashes.any():
        raise ArgumentError(f"{name} reads row {read[clashes][0]}, which another sequence writes in the same pool")


def _check_sources(values: dict[str, Integers], read: str, rows: str | None) -> None:
    """For a pool that a call both reads and writes."""
    if read != rows and (rows is None or rows in values):
        written = np.arange(len(values[read])) if rows is None else values[rows]
        _check_in_place(read, values[read], written, written >= 0)
    if "checkpoint_indices" in values:
        _check_in_place(read, values[read], values["checkpoint_indices"], values.get("state_indices", 0) >= 0)


def _check_checkpoint_offsets(values: dict[str, Integers], seqlen: int) -> None:
    offsets = values["checkpoint_offsets"]
    lengths = np.diff(values["cu_seqlens"]) if "cu_seqlens" in values else np.full(len(offsets), seqlen)
    is_used = (values.get("checkpoint_indices", offsets) >= 0) & (values.get("state_indices", 0) >= 0)
    if (wrong := np.flatnonzero(is_used & ((offsets < 0) | (offsets > lengths)))).size:
        at = wrong[0]
        raise ArgumentError(f"checkpoint_offsets holds {offsets[at]} at index {at}; 0 to {lengths[at]} is needed")


def _check_checkpoint_rows(values: dict[str, Integers], pool: str, size: int) -> None:
    rows = values["checkpoint_indices"]
    _check_rows("checkpoint_indices", rows, pool, size, is_written=True)
    if (shared := np.intersect1d(rows[rows >= 0], values.get("state_indices", rows[:0]))).size:
        raise ArgumentError(f"checkpoint_indices and state_indices both hold {shared[0]}; distinct rows are needed")


def _check_counts(accepted: Integers, most: int) -> None:
    if (wrong := accepted[(accepted < 0) | (accepted > most)]).size:
        raise ArgumentError(f"accepted holds {wrong[0]}; 0 to the buffer's max_tokens, {most}, is needed")


def check_indices(spec: OpSpec, values: dict[str, Integers], layouts: Layouts, addresses: dict[str, int]) -> None:
    """`values` has those of the indices that the host can see."""
    for name, layout in reversed(layouts.items()):
        arg = spec.args[name]
        if isinstance(arg, Offsets) and name in values:
            _check_offsets(name, values[name], spec.leader, layouts[spec.leader].shape[1])
        if isinstance(arg, Sources) and name in values:
            _check_rows(name, values[name], arg.pool, layouts[arg.pool].shape[0], is_written=False)
            if arg.in_place:
                _check_sources(values, name, spec.rows_of(arg.pool, layouts))
        if not arg.rows:
            continue
        if (rows := spec.rows_of(name, layouts)) in values:
            _check_rows(rows, values[rows], name, layout.shape[0], arg.written)
        if arg.written and "checkpoint_indices" in values:
            _check_checkpoint_rows(values, name, layout.shape[0])
        if isinstance(arg, Output) and addresses[name] == addresses.get(arg.may_be):
            read = spec.rows_of(arg.may_be, layouts)
            if read is not None and read in values:
                _check_sources(values, read, rows)
    if "checkpoint_offsets" in values:
        _check_checkpoint_offsets(values, layouts[spec.leader].shape[1])
    if "accepted" in values:
        _check_counts(values["accepted"], layouts["buffer"].shape[2])
