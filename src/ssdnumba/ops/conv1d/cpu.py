"""The convolution on NumPy, one sequence at a time."""

from collections.abc import Iterator

import numpy as np

from ssdnumba.dtypes import FLOAT64, accumulation_dtype
from ssdnumba.numerics import Array, Arrays, accepted_counts, sequence_places, sigmoid, silu_slope
from ssdnumba.plan.kernels.config import PADDING_MARK


class _Sequence:
    """Its inputs in one array, behind the initial state and enough zeros for any window or final state."""

    def __init__(self, arrays: Arrays, where: tuple[int, slice], initial_row: int, final_length: int) -> None:
        dtype, x = accumulation_dtype(arrays["x"].dtype), arrays["x"][where]
        marks = arrays["marks"][where] if "marks" in arrays else np.zeros(len(x))
        self.is_real = marks != PADDING_MARK
        x = np.where(self.is_real[:, None], x.astype(dtype), 0)
        self.weight, self.tokens = arrays["weight"].astype(dtype), len(x)
        state = arrays["initial_state"][initial_row].T if "initial_state" in arrays and initial_row >= 0 else x[:0]
        self.start = max(len(state), final_length, self.weight.shape[1] - 1)
        self.inputs = np.concatenate([np.zeros((self.start - len(state), x.shape[1]), dtype), state.astype(dtype), x])
        self.documents = np.pad((marks != 0).cumsum(), (self.start, 0))[:, None]
        self._scale = np.where(self.is_real, arrays["mask"][where].astype(dtype) if "mask" in arrays else 1, 0)[:, None]
        self.total = sum(inputs * weight for _, _, inputs, weight in self.taps()) + arrays.get(
            "bias", np.zeros(())
        ).astype(dtype)

    def scaled(self, values: Array) -> Array:
        return np.where(self._scale != 0, values * self._scale.astype(values.dtype), 0)

    def taps(self) -> Iterator[tuple[slice, Array, Array, Array]]:
        """For each tap: the inputs that it reads, which are in the token's document, their values, its weight."""
        for distance, weight in enumerate(self.weight.T[::-1]):
            read = slice(self.start - distance, self.start - distance + self.tokens)
            reaches = self.documents[read] == self.documents[self.start :]
            yield read, reaches, np.where(reaches, self.inputs[read], 0), weight

    def state_after(self, tokens: int, length: int) -> Array:
        held = slice(self.start + tokens - length, self.start + tokens)
        return np.where(self.documents[held] == self.documents[held][-1], self.inputs[held], 0).T

    def in_last_document(self, values: Array) -> Array:
        """Of the last tokens' values, with zeros for the other documents and for padding."""
        return np.where((self.documents[-len(values) :] == self.documents[-1]) & self.is_real[-1:].all(), values, 0)


def forward(silu: bool, arrays: Arrays) -> None:
    places, final = sequence_places(arrays), arrays.get("final_state")
    final_rows, length = arrays.get("state_indices", np.arange(len(places))), 0 if final is None else final.shape[2]
    live = arrays.get("live", np.empty(arrays["x"].shape[:2]))
    arrays["out"][...] = live[...] = 0
    initial_rows = arrays.get("initial_state_indices", final_rows)
    for index, (where, row, initial_row) in enumerate(zip(places, final_rows, initial_rows, strict=True)):
        if row >= 0:
            sequence = _Sequence(arrays, where, initial_row, length)
            live[where] = sequence.is_real
            arrays["out"][where] = sequence.scaled(sequence.total * (sigmoid(sequence.total) if silu else 1))
            if final is not None:
                final[row] = sequence.state_after(sequence.tokens, length)
                if "checkpoint_indices" in arrays and (checkpoint := arrays["checkpoint_indices"][index]) >= 0:
                    final[checkpoint] = sequence.state_after(arrays["checkpoint_offsets"][index], length)


def backward(silu: bool, arrays: Arrays) -> None:
    dfinal, dweight = arrays.get("dfinal_state"), np.zeros(arrays["weight"].shape)
    dbias, arrays["dx"][...] = np.zeros(len(dweight)), 0
    for index, where in enumerate(sequence_places(arrays)):
        sequence = _Sequence(arrays, where, index, 0 if dfinal is None else dfinal.shape[2])
        dinputs, dy = np.zeros_like(sequence.inputs), arrays["dy"][where].astype(sequence.inputs.dtype)
        g = sequence.scaled(dy * (silu_slope(sequence.total) if silu else 1))
        for distance, (read, reaches, inputs, weight) in enumerate(sequence.taps()):
            dinputs[read] += np.where(reaches, g * weight, 0)
            dweight[:, -1 - distance] += (g * inputs).sum(0, dtype=FLOAT64)
        dbias += g.sum(0, dtype=FLOAT64)
        if dfinal is not None:
            dinputs[-dfinal.shape[2] :] += sequence.in_last_document(dfinal[index].T.astype(dinputs.dtype))
        arrays["dx"][where] = dinputs[sequence.start :]
        if (dinitial := arrays.get("dinitial_state")) is not None:
            dinitial[index] = dinputs[sequence.start - dinitial.shape[2] : sequence.start].T
    arrays["dweight"][...] = dweight
    if "dbias" in arrays:
        arrays["dbias"][...] = dbias


def step(silu: bool, arrays: Arrays) -> None:
    one_token = {name: arrays[name][:, None] for name in ("x", "out", "live") if name in arrays}
    forward(silu, arrays | one_token | {"initial_state": arrays["state"], "final_state": arrays["state"]})


def drafts(silu: bool, arrays: Arrays) -> None:
    """Takes back the rejected tokens of the last step, and keeps what is needed to do so for this one's."""
    state, undo, rows = arrays["state"], arrays["undo"], arrays.get("state_indices", np.arange(len(arrays["state"])))
    accepted, length = accepted_counts(arrays.get("accepted"), arrays["pending"], rows), state.shape[2]
    for index, row in enumerate(rows):
        if row >= 0:
            history = np.concatenate([undo[row, : arrays["pending"][row]], state[row].T])[accepted[index] :][:length]
            state[row] = history.T
            if "x" in arrays:
                undo[row, : arrays["x"].shape[1]] = np.concatenate([history, arrays["x"][index].astype(state.dtype)])[
                    :-length
                ]
    if "x" in arrays:
        forward(silu, arrays | {"initial_state": state, "final_state": state})
