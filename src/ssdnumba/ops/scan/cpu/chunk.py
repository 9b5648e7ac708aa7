"""One chunk of a scan, as matrices. Arrays are (sequence, group, head of the group, token, channel)."""

import numpy as np

from ssdnumba.dtypes import FLOAT64, DType
from ssdnumba.numerics import Array, Arrays, activate_dt
from ssdnumba.ops.scan.spec import Problem

LOG_DECAY_FLOOR = -800.0  # exp of it is 0 in float64 already, and the floor keeps the sums small


def _exp(logs: Array, dtype: DType) -> Array:
    """Flushes to 0 just above the denormals, which slow BLAS down."""
    logs = logs.astype(dtype)
    logs[logs < 0.95 * np.log(np.finfo(dtype).tiny)] = -np.inf
    return np.asarray(np.exp(logs, out=logs))


class Chunk:
    def __init__(self, problem: Problem, arrays: Arrays, index: tuple[slice, slice]) -> None:
        self.problem, self.index, dtype, options = problem, index, problem.state_dtype, problem.options
        self.x, self.B, self.C = (self.read(arrays[name]) for name in ("x", "B", "C"))
        self.unclipped, dt = activate_dt(
            arrays["dt"][index], arrays.get("dt_bias"), options.dt_softplus, options.dt_limit
        )
        logs = dt * arrays["A"].astype(FLOAT64) if "A" in arrays else np.zeros_like(dt)
        if "log_decay" in arrays:
            logs += arrays["log_decay"][index].astype(FLOAT64)
        # Differences of these sums cancel, so they are formed in float64.
        sums = self.by_head(np.maximum(logs, LOG_DECAY_FLOOR)[..., None]).cumsum(-2)
        self.forgets = self.by_head((logs <= LOG_DECAY_FLOOR)[..., None])
        self.dt = self.by_head(dt[..., None]).astype(dtype)
        self.decay = np.exp(sums[..., -1:, :])  # float64, or its rounding piles up over a long sequence
        self.from_start = _exp(sums, dtype)
        self.to_end = _exp(sums[..., -1:, :] - sums, dtype)
        self.between = _exp(np.where(np.tri(sums.shape[-2], dtype=bool), sums - sums.swapaxes(-1, -2), -np.inf), dtype)
        self.skip = None
        if "D" in arrays:
            self.skip = arrays["D"].astype(dtype).reshape(problem.ngroups, problem.nheads // problem.ngroups, 1, -1)
        if "own_dt" in arrays:  # a token's share in its own output then joins D
            self.C_dot_B = (self.C * self.B).sum(-1, keepdims=True)
            own = self.read(arrays["own_dt"][..., None]) * self.C_dot_B
            self.skip = own if self.skip is None else own + self.skip
            self.between *= ~np.eye(sums.shape[-2], dtype=bool)

    def dt_slope(self) -> Array:
        """Of the step size in the raw dt. At a limit itself the gradient passes, as in PyTorch."""
        lower, upper = self.problem.options.dt_limit
        slope = -np.expm1(-self.unclipped) if self.problem.options.dt_softplus else 1.0
        return self.by_head(np.where((self.unclipped < lower) | (self.unclipped > upper), 0.0, slope)[..., None])

    def by_head(self, values: Array) -> Array:
        """From (sequence, token, head or group, channel)."""
        count, tokens, _, channels = values.shape
        return values.reshape(count, tokens, self.problem.ngroups, -1, channels).transpose(0, 2, 3, 1, 4)

    def read(self, array: Array) -> Array:
        return self.by_head(array[self.index]).astype(self.problem.state_dtype, order="C")

    def write(self, array: Array, values: Array) -> None:
        target = array[self.index]
        target[...] = values.transpose(0, 3, 1, 2, 4).reshape(target.shape)

    def output(self, state: Array) -> Array:
        """y before the gate, from the state that enters."""
        products = self.C @ self.B.swapaxes(-1, -2)
        scores = products * self.between * self.dt.swapaxes(-1, -2)
        if not (np.isfinite(products).all() and np.isfinite(self.dt).all()):  # those survive a decay of 0
            scores = np.tril(scores)
        y: Array = (self.C @ state.swapaxes(-1, -2)) * self.from_start + scores @ self.x
        return y if self.skip is None else y + self.skip * self.x

    def advance(self, state: Array) -> None:
        """Turn the state that enters into the one that leaves."""
        np.multiply(state, self.decay, out=state, casting="same_kind")
        state += (self.x * (self.dt * self.to_end)).swapaxes(-1, -2) @ self.B

    def retreat(self, gradient: Array, g: Array) -> None:
        """Turn the gradient of the state that leaves into that of the one that enters. `g` is the ungated y's."""
        np.multiply(gradient, self.decay, out=gradient, casting="same_kind")
        gradient += (g * self.from_start).swapaxes(-1, -2) @ self.C


def by_group(problem: Problem, states: Array) -> Array:
    return states.reshape(len(states), problem.ngroups, -1, problem.headdim, problem.dstate)
