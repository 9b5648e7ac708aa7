"""The gradients. A pass forwards keeps the state that enters each chunk; a pass backwards uses them."""

import numpy as np

from ssdnumba.dtypes import FLOAT64
from ssdnumba.numerics import Array, Arrays, sigmoid
from ssdnumba.ops.scan.cpu.chunk import Chunk, by_group
from ssdnumba.ops.scan.cpu.sequences import gather_states, runs_of
from ssdnumba.ops.scan.spec import GradientsWithDecay, Problem
from ssdnumba.spec.args import gradient_name


def _dot(left: Array, right: Array) -> Array:
    return np.asarray((left * right).sum(-1, keepdims=True))


def _through_gate(chunk: Chunk, arrays: Arrays, state: Array) -> Array:
    dy = chunk.read(arrays["dy"])
    if "z" not in arrays:
        return dy
    z = chunk.read(arrays["z"])
    opening = sigmoid(z)
    chunk.write(arrays["dz"], dy * opening * (1 + z * (1 - opening)) * chunk.output(state))
    return np.asarray(dy * z * opening)


def _chunk_gradients(chunk: Chunk, arrays: Arrays, totals: Arrays, S: Array, E: Array) -> None:
    """`S` enters the chunk. `E` is the gradient of the state that leaves, and becomes that of `S`."""
    x, B, C, dt, g = chunk.x, chunk.B, chunk.C, chunk.dt, _through_gate(chunk, arrays, S)
    G, V = C @ B.swapaxes(-1, -2), (g @ x.swapaxes(-1, -2)) * chunk.between
    gS, xE = (g @ S) * chunk.from_start, (x @ E) * chunk.to_end
    W = (V * dt.swapaxes(-1, -2)).sum(2, keepdims=True)
    dx = dt * ((B @ E.swapaxes(-1, -2)) * chunk.to_end + (G * chunk.between).swapaxes(-1, -2) @ g)
    chunk.write(arrays["dx"], dx if chunk.skip is None else dx + chunk.skip * g)
    chunk.write(arrays["dC"], gS.sum(2, keepdims=True) + W @ B)
    chunk.write(arrays["dB"], (dt * xE).sum(2, keepdims=True) + W.swapaxes(-1, -2) @ C)

    # A token's decay acts on the pairs that straddle it. Rows minus columns cancel, so they are float64.
    M, v = (G * V).astype(FLOAT64), _dot(xE, B).astype(FLOAT64)
    below = np.tril(M, -1) * dt.swapaxes(-1, -2)
    later = _dot(gS, C) + (below.sum(-1) - below.sum(-2))[..., None]
    earlier = np.roll(dt * v, 1, -2)
    earlier[..., 0, :] = chunk.decay[..., 0, :] * (S * E).sum((-2, -1))[..., None]
    da = later[..., ::-1, :].cumsum(-2)[..., ::-1, :] + earlier.cumsum(-2)
    da[chunk.forgets] = 0  # nothing passes such a token, so all that is left is rounding
    A = arrays["A"].astype(FLOAT64).reshape(*x.shape[1:3], 1, 1) if "A" in arrays else 0
    ddt = (v + M.sum(-2)[..., None] + A * da) * chunk.dt_slope()
    chunk.write(arrays["ddt"][..., None], ddt)
    if "dlog_decay" in arrays:
        chunk.write(arrays["dlog_decay"][..., None], da)
    if "own_dt" in arrays:
        chunk.write(arrays["g_dot_x"][..., None], _dot(g, x))
        chunk.write(arrays["down_dt"][..., None], _dot(g, x) * chunk.C_dot_B)
    for name, terms in (("dA", dt * da), ("ddt_bias", ddt), ("dD", g * x)):
        totals[name] += terms.sum((0, 3), dtype=FLOAT64).reshape(totals[name].shape)

    chunk.retreat(E, g)


def backward(problem: Problem, arrays: Arrays) -> None:
    for name in arrays.keys() & map(gradient_name, GradientsWithDecay._fields):
        arrays[name][...] = 0  # for padding
    nheads = problem.nheads
    totals = {"dA": np.zeros((nheads, 1)), "ddt_bias": np.zeros((nheads, 1)), "dD": np.zeros((nheads, problem.headdim))}
    for run in runs_of(problem, arrays):
        rows = np.arange(run.sequences.start, run.sequences.stop)
        states = [by_group(problem, gather_states(problem, arrays.get("initial_state"), rows))]
        for index in run.chunks()[:-1]:
            states.append(states[-1].copy())
            Chunk(problem, arrays, index).advance(states[-1])
        gradient = gather_states(problem, arrays.get("dfinal_state"), rows)
        for index in reversed(run.chunks()):
            _chunk_gradients(Chunk(problem, arrays, index), arrays, totals, states.pop(), by_group(problem, gradient))
        if "dinitial_state" in arrays:
            arrays["dinitial_state"][run.sequences] = gradient
    for name in totals.keys() & arrays.keys():
        target, total = arrays[name], totals[name]
        target[...] = (total if target.size == total.size else total.sum(1)).reshape(target.shape)


def state_gradient(problem: Problem, arrays: Arrays) -> None:
    for run in runs_of(problem, arrays):
        gradient = gather_states(problem, None, np.arange(run.sequences.start, run.sequences.stop))
        for index in reversed(run.chunks()):
            chunk = Chunk(problem, arrays, index)
            chunk.retreat(by_group(problem, gradient), chunk.read(arrays["dy"]))
        arrays["dinitial_state"][run.sequences] = gradient
