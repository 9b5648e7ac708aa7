"""What Mamba-3 adds to the scan, and its step, on NumPy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ssdnumba.dtypes import FLOAT64, accumulation_dtype
from ssdnumba.numerics import Array, Arrays, sequence_places, sigmoid, skip_and_gate
from ssdnumba.ops.mamba3.spec import parts_of

Tokens = tuple[int, slice] | int  # a sequence's, or in a step one row of the batch


def _turned(values: Array, angles: Array) -> Array:
    width, result = 2 * angles.shape[-1], values.copy()
    even, odd = values[..., 0:width:2], values[..., 1:width:2]
    cos = np.cos(angles).astype(values.dtype)
    sin = np.sin(angles).astype(values.dtype)
    result[..., 0:width:2] = even * cos - odd * sin
    result[..., 1:width:2] = odd * cos + even * sin
    return result


def _torques(values: Array, gradients: Array, count: int) -> Array:
    """The gradients of turning the first `count` pairs."""
    even, odd = np.s_[..., 0 : 2 * count : 2], np.s_[..., 1 : 2 * count : 2]
    return np.asarray(values[even] * gradients[odd] - values[odd] * gradients[even])


def _on_circle(angles: Array, like: Array) -> Array:
    """In [0, 2 pi), also after rounding to the dtype of `like`."""
    rounded = (angles % math.tau).astype(like.dtype)
    return np.where(rounded.astype(FLOAT64) >= math.tau, 0, rounded)


class _Terms:
    """Of some tokens. Heads are the axis before any channels."""

    def __init__(self, arrays: Arrays, tokens: Tokens) -> None:
        self.dt = arrays["dt"][tokens].astype(FLOAT64)
        self.mix = sigmoid(arrays["trap"][tokens].astype(FLOAT64))
        self.own = self.mix * self.dt
        self.earlier = (1 - self.mix) * self.dt  # the weights of this token and the last
        self.tanh = np.tanh(arrays["angles"][tokens].astype(FLOAT64))
        self.added = math.pi * self.dt[..., None] * self.tanh
        dtype = accumulation_dtype(arrays["x"].dtype)
        heads_per_group = self.dt.shape[-1] // arrays["B"].shape[-2]
        self.B, self.C = (
            np.add(arrays[name][tokens].repeat(heads_per_group, -2), arrays.get(f"{name}_bias", 0), dtype=dtype)
            for name in "BC"
        )


def _sequences(arrays: Arrays) -> Iterator[tuple[int, tuple[int, slice], _Terms, Array]]:
    """Each with its number, tokens, terms and angles. The angles start with those before the first token."""
    nheads = arrays["x"].shape[2]
    for index, tokens in enumerate(sequence_places(arrays)):
        terms = _Terms(arrays, tokens)
        first = _part(arrays, "initial_state_angle", index) + np.zeros((1, nheads, terms.added.shape[-1]))
        yield index, tokens, terms, np.concatenate([first, terms.added]).cumsum(0)


def _part(arrays: Arrays, name: str, index: int) -> Any:
    """Of a state that may be absent."""
    return arrays[name][index].astype(FLOAT64) if name in arrays else 0


def before_scan(arrays: Arrays) -> None:
    for index, tokens, terms, angles in _sequences(arrays):
        k = arrays["k"][tokens] = _turned(terms.B, angles[1:])
        arrays["q"][tokens] = _turned(terms.C, angles[1:])
        arrays["weights"][tokens] = arrays["own_dt"][tokens] = terms.own
        arrays["weights"][tokens][:-1] += terms.earlier[1:]
        _, ssm, last_k, last_x = (_part(arrays, name, index) for name in parts_of("initial_state"))
        if "entering" in arrays:
            added = (terms.earlier[0, :, None] * last_x)[..., None] * last_k[:, None] if len(k) else 0
            arrays["entering"][index] = ssm + added
        if "final_state_angle" in arrays:
            arrays["final_state_angle"][index] = _on_circle(angles[-1], arrays["final_state_angle"])
            arrays["final_state_B"][index] = k[-1] if len(k) else last_k
            arrays["final_state_x"][index] = arrays["x"][tokens][-1] if len(k) else last_x


def after_scan(arrays: Arrays) -> None:
    """From the scan's gradients to those of Mamba-3's own inputs."""
    for name in ("ddt", "dtrap", "dangles", "dB", "dC"):
        arrays[name][...] = 0  # for padding
    totals: Arrays = {name: np.zeros(arrays[name].shape) for name in ("dB_bias", "dC_bias") if name in arrays}
    for index, tokens, terms, angles in _sequences(arrays):
        dangle, _, dk, dx = (_part(arrays, name, index) for name in parts_of("dfinal_state"))
        if len(terms.dt):
            arrays["dk"][tokens][-1] += dk
            arrays["dx"][tokens][-1] += dx
            dk = dx = 0
        dB, dC = (_turned(arrays[name][tokens], -angles[1:]) for name in ("dk", "dq"))
        torques = _torques(terms.B, dB, angles.shape[-1]) + _torques(terms.C, dC, angles.shape[-1])
        dadded = dangle + torques[::-1].cumsum(0, FLOAT64)[::-1]
        own = (arrays["own_dt"][tokens] * arrays["g_dot_x"][tokens])[..., None]
        for name, by_head in (("dB", dB + own * terms.C), ("dC", dC + own * terms.B)):
            arrays[name][tokens] = _summed_to(by_head, arrays[name].shape[2])
            if f"{name}_bias" in totals:
                totals[f"{name}_bias"] += by_head.sum(0, FLOAT64)

        dearlier = np.zeros(terms.dt.shape)
        dearlier[1:] = arrays["dweights"][tokens][:-1]
        if "entering" in arrays:
            dS, last_k, last_x = (_part(arrays, name, index) for name in ("dentering", *parts_of("initial_state")[2:]))
            by_column, weight = (last_x[:, None] @ dS)[:, 0], terms.earlier[:1].sum(0)[:, None]
            dearlier[:1] = (by_column * last_k).sum(-1)
            arrays["dinitial_state_angle"][index] = dadded[0] if len(dadded) else dangle
            arrays["dinitial_state_B"][index] = dk + weight * by_column
            arrays["dinitial_state_x"][index] = dx + weight * (dS @ last_k[..., None])[..., 0]
        _grad_tokens(arrays, tokens, terms, dadded, dearlier)
    for name, total in totals.items():
        arrays[name][...] = total


def _summed_to(by_head: Array, groups: int) -> Array:
    tokens, nheads, channels = by_head.shape
    return np.asarray(by_head.reshape(tokens, groups, nheads // groups, channels).sum(2))


def _grad_tokens(arrays: Arrays, tokens: Tokens, terms: _Terms, dadded: Array, dearlier: Array) -> None:
    down = arrays["dweights"][tokens] + arrays["down_dt"][tokens]
    arrays["ddt"][tokens] = terms.mix * down + (1 - terms.mix) * dearlier + math.pi * (dadded * terms.tanh).sum(-1)
    arrays["dtrap"][tokens] = terms.own * (1 - terms.mix) * (down - dearlier)
    dangles = dadded * math.pi * terms.dt[..., None] * (1 - terms.tanh**2)
    arrays["dangles"][tokens] = _summed_to(dangles, arrays["dangles"].shape[2])


def step(arrays: Arrays) -> None:
    dtype, out = accumulation_dtype(arrays["x"].dtype), arrays["out"]
    for index, row in enumerate(arrays.get("state_indices", range(len(out)))):
        if row < 0:
            out[index] = 0
            continue
        terms, x = _Terms(arrays, index), arrays["x"][index].astype(dtype)
        angle, ssm, last_k, last_x = (arrays[name][row] for name in parts_of("state"))
        angles = angle.astype(FLOAT64) + terms.added
        k, q = _turned(terms.B, angles), _turned(terms.C, angles)
        own, earlier = (weight.astype(dtype)[:, None, None] for weight in (terms.own, terms.earlier))
        decay = np.exp(arrays["log_decay"][index].astype(dtype))[:, None, None]
        before = ssm.astype(dtype) + earlier * last_x.astype(dtype)[..., None] * last_k.astype(dtype)[:, None]
        state = decay * before + own * x[..., None] * k[:, None]
        angle[...] = _on_circle(angles, angle)
        ssm[...], last_k[...], last_x[...] = state, k, x
        out[index] = skip_and_gate(arrays, index, (state @ q[..., None])[..., 0], x)
