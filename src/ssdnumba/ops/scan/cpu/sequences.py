"""Cuts a call into runs of sequences that NumPy can take together."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ssdnumba.dsl.tiles.sizes import CHUNK
from ssdnumba.numerics import Array, Arrays
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.kernels.config import DOCUMENT_START, PADDING_MARK

WORKING_SET = 1 << 19  # elements in a run's largest temporary: small enough for the caches


class Run(NamedTuple):
    """Sequences of one length: some rows of a batch, one packed sequence, or one document."""

    rows: slice
    start: int
    stop: int
    sequences: slice
    is_padding: bool = False

    def chunks(self) -> list[tuple[slice, slice]]:
        """Indices into a (batch, token, ...) array."""
        return [(self.rows, slice(at, min(at + CHUNK, self.stop))) for at in range(self.start, self.stop, CHUNK)]


def runs_of(problem: Problem, arrays: Arrays) -> Iterator[Run]:
    if problem.packed:
        for index, (start, stop) in enumerate(pairwise(arrays["cu_seqlens"].tolist())):
            yield Run(slice(0, 1), start, stop, slice(index, index + 1))
        return
    if "marks" in arrays:
        for row, marks in enumerate(arrays["marks"]):
            rows, is_padding = slice(row, row + 1), marks == PADDING_MARK
            starts = 1 + np.flatnonzero((marks[1:] == DOCUMENT_START) | (is_padding[1:] & ~is_padding[:-1]))
            for start, stop in pairwise([0, *starts.tolist(), len(marks)]):
                yield Run(rows, start, stop, rows, is_padding[start])
        return
    tokens = min(CHUNK, problem.seqlen)
    count = max(1, WORKING_SET // (problem.nheads * max(tokens, problem.headdim) * max(tokens, problem.dstate)))
    for first in range(0, problem.batch, count):
        rows = slice(first, min(first + count, problem.batch))
        yield Run(rows, 0, problem.seqlen, rows)


def gather_states(problem: Problem, pool: Array | None, rows: Array) -> Array:
    """Those rows of the pool, and zeros for a negative row."""
    states = np.zeros((len(rows), *problem.state_shape[1:]), problem.state_dtype)
    if pool is not None:
        states[rows >= 0] = pool[rows[rows >= 0]]
    return states
