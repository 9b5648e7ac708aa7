"""The norm on NumPy."""

from typing import Any

import numpy as np

from ssdnumba.dtypes import FLOAT64, accumulation_dtype
from ssdnumba.numerics import Array, Arrays, sigmoid, silu_slope
from ssdnumba.ops.rmsnorm.spec import NormOptions


class _Groups:
    """Arrays are (row, group, channel). Without a weight there is only the gate."""

    def __init__(self, options: NormOptions, arrays: Arrays) -> None:
        self._arrays, self._dtype, channels = arrays, accumulation_dtype(arrays["x"].dtype), arrays["x"].shape[-1]
        self._shape = -1, channels // (options.group_size or channels), options.group_size or channels
        self.x, self.z, self.weight = self.read("x", 0), self.read("z", 0), self.read("weight", 1)
        gate = self.z * sigmoid(self.z) if "z" in arrays else 1
        self.gate_first: Any
        self.gate_last: Any
        self.gate_first, self.gate_last = (1, gate) if options.norm_before_gate else (gate, 1)
        u = self.x * self.gate_first
        scale = (
            1 / np.sqrt(np.square(u).mean(-1, keepdims=True) + options.eps)
            if "weight" in arrays
            else np.ones((), self._dtype)
        )
        self.scale = self._where_live(scale)
        self.normed = u * self.scale
        self.ungated = self.normed * self.weight + self.read("bias", 0)

    def read(self, name: str, default: int) -> Array:
        if name not in self._arrays:
            return np.array(default, self._dtype)
        values = self._arrays[name].astype(self._dtype).reshape(self._shape)
        return values if name in ("weight", "bias") else self._where_live(values)

    def _where_live(self, values: Array) -> Array:
        return np.where(self._arrays["live"].reshape(-1, 1, 1) != 0, values, 0) if "live" in self._arrays else values


def forward(options: NormOptions, arrays: Arrays) -> None:
    if arrays["x"].size:
        groups = _Groups(options, arrays)
        arrays["out"][...] = (groups.ungated * groups.gate_last).reshape(arrays["out"].shape)


def backward(options: NormOptions, arrays: Arrays) -> None:
    if not arrays["x"].shape[-1]:
        return
    groups = _Groups(options, arrays)
    dy = groups.read("dy", 0)
    g = dy * groups.gate_last
    dnormed = g * groups.weight
    pull = (dnormed * groups.normed).mean(-1, keepdims=True) if "weight" in arrays else 0
    du = groups.scale * (dnormed - groups.normed * pull)
    gradients = {
        "dx": du * groups.gate_first,
        "dz": silu_slope(groups.z) * (dy * groups.ungated if options.norm_before_gate else du * groups.x),
        "dweight": (g * groups.normed).sum(0, dtype=FLOAT64),
        "dbias": g.sum(0, dtype=FLOAT64),
    }
    for name in gradients.keys() & arrays.keys():
        arrays[name][...] = gradients[name].reshape(arrays[name].shape)


def add_forward(options: NormOptions, arrays: Arrays) -> None:
    """z is the residual."""
    total = arrays["x"].astype(accumulation_dtype(arrays["x"].dtype))
    if "z" in arrays:
        total = total + arrays["z"].astype(accumulation_dtype(arrays["z"].dtype))
    for name in arrays.keys() & {"total", "rounded_total"}:
        arrays[name][...] = total
    forward(options, {name: arrays[name] for name in arrays.keys() & {"weight", "bias", "out"}} | {"x": total})


def add_backward(options: NormOptions, arrays: Arrays) -> None:
    """x is the total, z its gradient, and dz that of the residual."""
    total = arrays["x"].astype(np.promote_types(*(accumulation_dtype(arrays[name].dtype) for name in ("x", "dy"))))
    du = np.empty_like(total)
    backward(options, {name: arrays[name] for name in arrays.keys() - {"z", "dz"}} | {"x": total, "dx": du})
    for name in arrays.keys() & {"dx", "dz"}:
        arrays[name][...] = du + arrays["z"].astype(du.dtype) if "z" in arrays else du
