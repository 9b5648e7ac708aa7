"""One token, and tokens that wait in a buffer."""

from typing import Any

import numpy as np

from ssdnumba.dtypes import FLOAT64, accumulation_dtype
from ssdnumba.errors import ArgumentError
from ssdnumba.numerics import Array, Arrays, accepted_counts, activate_dt, skip_and_gate
from ssdnumba.ops.decode.spec import CAPACITY, StepOptions


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def step(options: StepOptions, arrays: Arrays) -> None:
    dtype, out, (batch, nheads, _) = accumulation_dtype(arrays["x"].dtype), arrays["out"], arrays["x"].shape
    bias = _with_rank(arrays["dt_bias"], 2) if "dt_bias" in arrays else None
    dt = activate_dt(_with_rank(arrays["dt"], 3), bias, options.dt_softplus, options.dt_limit)[1].astype(dtype)[
        ..., None
    ]
    A, group = _with_rank(arrays["A"], 3).astype(dtype), np.arange(nheads) // (nheads // arrays["B"].shape[1])
    log_decay = _with_rank(arrays.get("log_decay", np.zeros(batch)), 4).astype(dtype)
    for index, row in enumerate(arrays.get("state_indices", range(batch))):
        if row < 0:
            out[index] = 0
            continue
        x, B, C = (arrays[name][index].astype(dtype) for name in ("x", "B", "C"))
        decay = np.exp(dt[index] * A + log_decay[index])
        state = arrays["state"][row].astype(dtype) * decay + dt[index] * x[..., None] * B[group, None]
        arrays["state"][row] = state
        out[index] = skip_and_gate(arrays, index, (state @ C[group, :, None])[..., 0], x)


class _Row:
    """One row of a pool with a buffer. It keeps the GPU's layout, so a buffer may move between them."""

    def __init__(self, arrays: Arrays, row: int) -> None:
        self.state, self.header, self.dt, self.x, self.B = (
            arrays[name][row] for name in ("state", "header", "stored_dt", "stored_x", "stored_B")
        )
        self.x, self.B = self.x[..., : self.state.shape[1]], self.B[..., : self.state.shape[2]]
        self.A, (self.count, self.pending, self.ring_start) = (
            arrays["A"].astype(FLOAT64),
            self.header[0, 0, :3].tolist(),
        )

    def true_state(self) -> Array:
        nheads, slots, dtype = len(self.A), slice(self.count), self.dt.dtype
        logs = np.pad(self.dt[:, 0, slots] * self.A[:, None], ((0, 0), (0, 1)))
        decays = np.exp(logs[:, ::-1].cumsum(1)[:, ::-1])  # from before each slot to the end
        weighted = self.x[:, slots].astype(dtype) * (self.dt[:, 0, slots] * decays[:, 1:])[..., None].astype(dtype)
        B = self.B[:, (self.ring_start + np.arange(self.count)) % self.B.shape[1]].astype(dtype)
        added = weighted.swapaxes(1, 2) @ B.repeat(nheads // len(B), 0)
        return np.asarray((self.state.astype(dtype) * decays[:, :1, None] + added).astype(dtype))

    def fold(self) -> None:
        if self.count:
            self.state[...] = self.true_state()
        self.count, self.ring_start = 0, (self.ring_start + self.count) % self.B.shape[1]

    def append(self, x: Array, dt: Array, B: Array) -> None:
        self.x[:, self.count], self.dt[..., self.count] = x, dt[:, None]
        self.B[:, (self.ring_start + self.count) % self.B.shape[1]] = B
        self.count += 1


def check_counts(max_tokens: int, arrays: Arrays) -> None:
    """The GPU forces these into range instead."""
    rows = arrays.get("state_indices", np.arange(len(arrays["header"])))
    for index in np.flatnonzero(rows >= 0):
        count, pending, ring_start = arrays["header"][rows[index], 0, 0, :3].tolist()
        if not (
            0 <= pending <= min(count, max_tokens) and count <= CAPACITY and 0 <= ring_start < CAPACITY + max_tokens
        ):
            raise ArgumentError(f"row {rows[index]} of buffer holds what no step wrote; make it with step_buffer")
        if "accepted" in arrays and 0 < pending < (accepted := arrays["accepted"][index]):
            raise ArgumentError(
                f"accepted holds {accepted} at index {index}, but that row's last step had {pending} tokens"
            )


def buffered_step(options: Any, are_drafts: bool, arrays: Arrays) -> None:
    """Without x it flushes."""
    rows, tokens = (
        arrays.get("state_indices", np.arange(len(arrays["state"]))),
        arrays["x"].shape[1] if "x" in arrays else 0,
    )
    accepted = accepted_counts(arrays.get("accepted"), arrays["header"][:, 0, 0, 1], rows)
    if tokens:
        dt = activate_dt(arrays["dt"], arrays.get("dt_bias"), options.dt_softplus, options.dt_limit)[1]
        arrays["out"][rows < 0] = 0
    for index in np.flatnonzero(rows >= 0):
        row = _Row(arrays, rows[index])
        row.count += accepted[index] - row.pending
        if not tokens or row.count + tokens > CAPACITY:
            row.fold()
        for token in range(tokens):
            x, C = (arrays[name][index, token].astype(row.dt.dtype) for name in ("x", "C"))
            row.append(x, dt[index, token], arrays["B"][index, token])
            y = (row.true_state() @ C.repeat(len(x) // len(C), 0)[..., None])[..., 0]
            arrays["out"][index, token] = skip_and_gate(arrays, (index, token), y, x)
        row.header[..., :3] = row.count, tokens * are_drafts, row.ring_start if tokens else 0


def empty_rows(arrays: Arrays) -> None:
    header, to_fold = arrays["header"], arrays["to_fold"]
    kept = np.concatenate([to_fold[:0], *(arrays[name] for name in arrays if name.startswith("kept"))])
    is_first = np.isin(np.arange(len(kept)), np.unique(kept, return_index=True)[1])
    to_fold[...] = np.where(is_first & (kept >= 0), kept, -1)
    dropped = np.setdiff1d(arrays.get("dropped", to_fold[:0]), kept)
    header[dropped[dropped >= 0]] = 0


def accept_drafts(arrays: Arrays) -> None:
    rows, header = arrays["state_indices"], arrays["header"]
    accepted = accepted_counts(arrays["accepted"], header[:, 0, 1], rows)
    for row, count in zip(rows[rows >= 0], accepted[rows >= 0], strict=True):
        header[row, :, 0] += count - header[row, :, 1]
        header[row, :, 1] = 0
