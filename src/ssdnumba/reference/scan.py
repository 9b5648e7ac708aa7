"""The recurrence in float64, one token at a time. Everything else is tested against it."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Flags = NDArray[np.bool_]


def float64_of(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):  # NumPy cannot read torch's bfloat16
        tensor = tensor.detach().cpu().double()
    return np.asarray(tensor).astype(np.float64)


def ssd(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    seq_idx: ArrayLike | None = None,
    log_decay: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.ssd` and returns `(y, final_state)`."""
    return Scan.of(**locals()).run()


def ssd_chunked(
    x: ArrayLike,
    delta: ArrayLike,
    delta_a: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.ssd_chunked`."""
    y, state = Scan.of_chunks(x, delta, delta_a, B, C, D, z, initial_state).run()
    return np.moveaxis(y, 1, -1).reshape(np.shape(x)), state


def sequences_of(batch: int, seqlen: int, cu_seqlens: ArrayLike | None) -> list[tuple[int, int, int]]:
    """Each one's batch row, start and stop."""
    if cu_seqlens is None:
        return [(row, 0, seqlen) for row in range(batch)]
    return [(0, start, stop) for start, stop in pairwise(float64_of(cu_seqlens).astype(int))]


def documents_of(batch: int, seqlen: int, seq_idx: ArrayLike | None) -> tuple[Flags, Flags]:
    """For each token: whether the state is forgotten before it, and whether it is padding."""
    labels = np.zeros((batch, seqlen)) if seq_idx is None else float64_of(seq_idx)
    return (np.diff(labels, prepend=labels[:, :1]) != 0) | (labels < 0), labels < 0


def silu(values: Array) -> Array:
    return values * np.exp(-np.logaddexp(0, -values))


class Scan(NamedTuple):
    """The terms of the recurrence, with nothing optional and no activation left to apply."""

    x: Array
    dt: Array
    B: Array
    C: Array
    D: Array  # (nheads, headdim or 1)
    gate: Array
    initial_state: Array
    log_decay: Array
    sequences: list[tuple[int, int, int]]  # batch row, start and stop
    documents: tuple[Flags, Flags]

    @classmethod
    def of(
        cls,
        x: ArrayLike,
        dt: ArrayLike,
        A: ArrayLike,
        B: ArrayLike,
        C: ArrayLike,
        D: ArrayLike | None = None,
        z: ArrayLike | None = None,
        dt_bias: ArrayLike | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        initial_state: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        seq_idx: ArrayLike | None = None,
        log_decay: ArrayLike | None = None,
    ) -> "Scan":
        x, B, dt = float64_of(x), float64_of(B), float64_of(dt) + (0 if dt_bias is None else float64_of(dt_bias))
        dt = np.clip(np.logaddexp(0, dt) if dt_softplus else dt, *dt_limit)
        batch, seqlen, nheads, headdim = x.shape
        sequences = sequences_of(batch, seqlen, cu_seqlens)
        skip = np.zeros((nheads, 1)) if D is None else float64_of(D).reshape(nheads, -1)
        gate = np.ones(x.shape) if z is None else silu(float64_of(z))
        shape = len(sequences), nheads, headdim, B.shape[3]
        states = np.zeros(shape) if initial_state is None else float64_of(initial_state)
        logs = dt * float64_of(A) + (0 if log_decay is None else float64_of(log_decay))
        return cls(x, dt, B, float64_of(C), skip, gate, states, logs, sequences, documents_of(batch, seqlen, seq_idx))

    @classmethod
    def of_chunks(
        cls,
        x: ArrayLike,
        delta: ArrayLike,
        delta_a: ArrayLike,
        B: ArrayLike,
        C: ArrayLike,
        D: ArrayLike | None = None,
        z: ArrayLike | None = None,
        initial_state: ArrayLike | None = None,
    ) -> "Scan":
        def by_token(tensor: ArrayLike) -> Array:
            *outer, nchunks, chunk = (array := float64_of(tensor)).shape
            return np.moveaxis(array.reshape(*outer, nchunks * chunk), -1, 1)

        return cls.of(
            by_token(x), by_token(delta), 0, by_token(B), by_token(C), D, None if z is None else by_token(z),
            dt_limit=(-math.inf, math.inf), initial_state=initial_state, log_decay=by_token(delta_a),
        )  # fmt: skip

    def absolute(self, at_least: float = 0) -> "Scan":
        """The same with nothing that can cancel, and with no value or decay under `at_least`."""
        x, dt, B, C, D, gate, states = (np.maximum(abs(values), at_least) for values in self[:7])
        log_decay = np.maximum(self.log_decay, math.log(at_least) if at_least else -math.inf)
        return Scan(x, dt, B, C, D, gate, states, log_decay, self.sequences, self.documents)

    def run(self) -> tuple[Array, Array]:
        x, dt, B, C, D, gate, states, log_decay, sequences, (forgets, is_padding) = self
        group = np.arange(x.shape[2]) // (x.shape[2] // B.shape[2])
        y, states = np.zeros(x.shape), states.copy()
        for state, (row, start, stop) in zip(states, sequences, strict=True):
            for t in range(start, stop):
                if forgets[row, t]:
                    state[...] = 0
                if is_padding[row, t]:
                    continue
                state *= np.exp(log_decay[row, t])[:, None, None]
                state += (dt[row, t, :, None] * x[row, t])[:, :, None] * B[row, t, group, None, :]
                y[row, t] = ((state @ C[row, t, group, :, None])[..., 0] + D * x[row, t]) * gate[row, t]
        return y, states
