"""The forward scan. It holds one chunk at a time, so its memory does not grow with the length."""

import numpy as np

from ssdnumba.numerics import Array, Arrays, sigmoid
from ssdnumba.ops.scan.cpu.chunk import Chunk, by_group
from ssdnumba.ops.scan.cpu.sequences import Run, gather_states, runs_of
from ssdnumba.ops.scan.spec import Problem


def _take_snapshots(problem: Problem, arrays: Arrays, run: Run, chunk: slice, entering: Array) -> None:
    """Those whose last token is in the chunk. An empty chunk takes those of no tokens."""
    if "snapshots" in arrays:
        pool, ends = arrays["snapshots"], arrays["snapshot_offsets"][1:]
        rows, sequences = np.arange(len(ends)), np.zeros(len(ends), int)
    else:
        pool = arrays["final_state"]
        ends = (run.start if problem.packed else 0) + arrays["checkpoint_offsets"][run.sequences]
        rows = np.where(arrays["state_indices"] < 0, -1, arrays["checkpoint_indices"])[run.sequences]
        sequences = np.arange(len(ends))
    is_ours = (rows >= 0) & ((ends == chunk.stop) | ((ends > chunk.start) & (ends < chunk.stop)))
    for row, sequence, end in zip(rows[is_ours], sequences[is_ours], ends[is_ours], strict=True):
        state, batch = entering[sequence, None].copy(), run.rows.start + sequence
        if end > chunk.start and not run.is_padding:
            Chunk(problem, arrays, (slice(batch, batch + 1), slice(chunk.start, end))).advance(by_group(problem, state))
        pool[row] = state[0]


def forward(problem: Problem, arrays: Arrays) -> None:
    """Fills `out` and `final_state`, whichever are there."""
    y, has_snapshots = arrays.get("out"), "snapshots" in arrays or "checkpoint_indices" in arrays
    final_rows = arrays.get("state_indices", np.arange(problem.nseqs))
    initial_rows = np.where(final_rows < 0, -1, arrays.get("initial_state_indices", final_rows))
    for run in runs_of(problem, arrays):
        begins = problem.packed or run.start == 0  # its sequence, which a later document does not
        states = gather_states(problem, arrays.get("initial_state") if begins else None, initial_rows[run.sequences])
        state, rows = by_group(problem, states), final_rows[run.sequences]
        if has_snapshots and begins:
            _take_snapshots(problem, arrays, run, slice(run.start, run.start), states)
        if run.is_padding:
            states[...] = 0
        for index in run.chunks():
            if has_snapshots:
                _take_snapshots(problem, arrays, run, index[1], states)
            if run.is_padding:
                arrays["out"][index] = 0
                continue
            chunk = Chunk(problem, arrays, index)
            if y is not None:
                values = chunk.output(state)
                if "z" in arrays:
                    z = chunk.read(arrays["z"])
                    values *= z * sigmoid(z)
                values[rows < 0] = 0
                chunk.write(y, values)
            chunk.advance(state)
        if "final_state" in arrays:
            arrays["final_state"][rows[rows >= 0]] = states[rows >= 0]
    if problem.packed and y is not None:
        y[:, arrays["cu_seqlens"][-1] :] = 0
    if "snapshots" in arrays:
        arrays["snapshots"][np.diff(arrays["snapshot_offsets"]) == 0] = 0
