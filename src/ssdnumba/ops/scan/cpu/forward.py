"""The forward scan. It holds one chunk at a time, so its memory does not grow with the length."""

import numpy as np

from ssdnumba.numerics import Arrays, sigmoid
from ssdnumba.ops.scan.cpu.chunk import Chunk, by_group
from ssdnumba.ops.scan.cpu.sequences import gather_states, runs_of
from ssdnumba.ops.scan.spec import Problem


def forward(problem: Problem, arrays: Arrays) -> None:
    """Fills `out` and `final_state`, whichever are there."""
    y = arrays.get("out")
    final_rows = arrays.get("state_indices", np.arange(problem.nseqs))
    initial_rows = np.where(final_rows < 0, -1, arrays.get("initial_state_indices", final_rows))
    for run in runs_of(problem, arrays):
        states = gather_states(problem, arrays.get("initial_state"), initial_rows[run.sequences])
        state, rows = by_group(problem, states), final_rows[run.sequences]
        for index in run.chunks():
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
