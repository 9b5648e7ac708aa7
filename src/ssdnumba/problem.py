"""The sizes and options of a scan, checked against each other and frozen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ssdnumba.dtypes import CPU_FLOATS, GPU_FLOATS, INTEGERS, DType, accumulation_dtype
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import HOST, Layouts, device_name

BACKENDS = ("hopper", "portable", "cpu")
INDEX_TENSORS = ("cu_seqlens", "state_indices", "initial_state_indices")
WRITTEN_TENSORS = ("out", "final_state", "state", "log")
DIFFERENTIABLE = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
NO_LIMIT = (-math.inf, math.inf)

Shape = tuple[int, ...]


def gradient_name(name: str) -> str:
    return f"d{name}"


class Options(NamedTuple):
    """The arguments that are not tensors."""

    backend: str | None = None
    softplus: bool = False
    limits: tuple[float, float] = NO_LIMIT
    batch_invariant: bool = False
    final_state: bool = True


def read_options(
    backend: Any, softplus: Any, limits: Any, batch_invariant: Any = False, final_state: Any = True
) -> Options:
    if backend is not None and backend not in BACKENDS:
        raise ArgumentError(f"backend is {backend!r}; one of {', '.join(BACKENDS)}, or None, is needed")
    try:
        lower, upper = map(float, limits)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"dt_limit is {limits!r}; a pair of numbers is needed") from error
    if not lower <= upper:
        raise ArgumentError(f"dt_limit is {limits!r}; a lower limit and then an upper one are needed")
    return Options(backend, bool(softplus), (lower, upper), bool(batch_invariant), bool(final_state))


@dataclass(frozen=True)
class Problem:
    batch: int
    seqlen: int
    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    nseqs: int
    dtype: DType
    packed: bool
    options: Options

    def __post_init__(self) -> None:
        for name in ("nheads", "headdim", "ngroups", "dstate"):
            if getattr(self, name) < 1:
                raise ArgumentError(f"{name} is {getattr(self, name)}; at least 1 is needed")
        if self.nheads % self.ngroups:
            raise ArgumentError(f"x has {self.nheads} heads, which the {self.ngroups} groups of B and C do not divide")

    @property
    def state_shape(self) -> Shape:
        return self.nseqs, self.nheads, self.headdim, self.dstate

    @property
    def state_dtype(self) -> DType:
        return accumulation_dtype(self.dtype)

    @property
    def float32_limits(self) -> tuple[float, float]:
        with np.errstate(over="ignore"):
            return float(np.float32(self.options.limits[0])), float(np.float32(self.options.limits[1]))


def check_tensors(layouts: Layouts, required: Sequence[str]) -> None:
    """What holds for every operation: presence, devices, dtypes and writability. `required[0]` leads."""
    for name in required:
        if name not in layouts:
            raise ArgumentTypeError(f"{name} is None; a tensor is needed")
    leader, device = required[0], layouts[required[0]].device
    for name, layout in layouts.items():
        is_index = name in INDEX_TENSORS
        if layout.device != device and not (is_index and layout.device == HOST):
            raise ArgumentError(f"{name} is on {device_name(layout.device)}, but {leader} is on {device_name(device)}")
        allowed = INTEGERS if is_index else GPU_FLOATS if device >= 0 else CPU_FLOATS
        if layout.dtype not in allowed:
            names = ", ".join(dtype.name for dtype in allowed)
            raise ArgumentTypeError(
                f"{name} has dtype {layout.dtype}; on {device_name(device)} one of {names} is needed"
            )
        if layout.device >= 0 and layout.misalignment % layout.dtype.itemsize:
            raise ArgumentError(f"{name} starts at an address that is no multiple of its item size")
        if name in WRITTEN_TENSORS and not layout.writable:
            raise ArgumentError(f"{name} is read-only; a writable tensor is needed")
        if name in WRITTEN_TENSORS and layout.may_repeat_elements:
            raise ArgumentError(
                f"{name} has strides {layout.strides}, so its elements overlap; distinct ones are needed"
            )


def shape_of(layouts: Layouts, name: str, axes: str) -> Shape:
    """The tensor's shape, which must have as many axes as `axes` names."""
    shape = layouts[name].shape
    if len(shape) != len(axes.split(",")):
        raise ArgumentError(f"{name} has shape {shape}; ({axes}) is needed")
    return shape


def expect(layouts: Layouts, name: str, axes: str, *shapes: Shape) -> None:
    """If the tensor is given, it has one of these shapes."""
    if name in layouts and layouts[name].shape not in shapes:
        needed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ArgumentError(f"{name} has shape {layouts[name].shape}; ({axes}) = {needed} is needed")


def expect_like_x(layouts: Layouts, axes: str) -> None:
    x = layouts["x"]
    for name in ("z", "out", "dy"):
        expect(layouts, name, axes, x.shape)
    if "out" in layouts and layouts["out"].dtype != x.dtype:
        raise ArgumentTypeError(f"out has dtype {layouts['out'].dtype}; x's dtype, {x.dtype}, is needed")


def expect_skip(layouts: Layouts, problem: Problem) -> None:
    nheads = problem.nheads
    expect(layouts, "D", "nheads [, headdim or 1]", (nheads,), (nheads, problem.headdim), (nheads, 1))


def expect_states(layouts: Layouts, name: str, problem: Problem, pooled: bool) -> None:
    if name in layouts:
        rows = layouts[name].shape[:1] if pooled else (problem.nseqs,)
        axes = f"{'rows' if pooled else 'nseqs'}, nheads, headdim, dstate"
        expect(layouts, name, axes, (*rows, *problem.state_shape[1:]))


def scan_problem(layouts: Layouts, options: Options, also_required: Sequence[str] = ()) -> Problem:
    """For `ssd` and `ssd_backward`."""
    check_tensors(layouts, ("x", "dt", "A", "B", "C", *also_required))
    x_axes, group_axes = "batch, seqlen, nheads, headdim", "batch, seqlen, ngroups, dstate"
    batch, seqlen, nheads, headdim = shape_of(layouts, "x", x_axes)
    ngroups, dstate = shape_of(layouts, "B", group_axes)[2:]
    nseqs, packed = batch, "cu_seqlens" in layouts
    if packed:
        nseqs = shape_of(layouts, "cu_seqlens", "nseqs + 1")[0] - 1
        if nseqs < 0:
            raise ArgumentError("cu_seqlens is empty; nseqs + 1 offsets from 0 are needed")
        if batch != 1:
            raise ArgumentError(f"x has batch {batch}; with cu_seqlens a batch of 1 is needed")
    problem = Problem(batch, seqlen, nheads, headdim, ngroups, dstate, nseqs, layouts["x"].dtype, packed, options)

    for name in ("dt", "log_decay"):
        expect(layouts, name, "batch, seqlen, nheads", (batch, seqlen, nheads))
    for name in ("B", "C"):
        expect(layouts, name, group_axes, (batch, seqlen, ngroups, dstate))
    for name in ("A", "dt_bias"):
        expect(layouts, name, "nheads", (nheads,))
    expect_like_x(layouts, x_axes)
    expect_skip(layouts, problem)
    for indices, pool in (("state_indices", "final_state"), ("initial_state_indices", "initial_state")):
        expect(layouts, indices, "nseqs", (nseqs,))
        if indices in layouts and pool not in layouts:
            raise ArgumentError(f"{indices} is given, so {pool} is needed: the pool that it points into")
    pooled = "state_indices" in layouts
    expect_states(layouts, "initial_state", problem, pooled or "initial_state_indices" in layouts)
    expect_states(layouts, "final_state", problem, pooled)
    expect_states(layouts, "dfinal_state", problem, pooled=False)
    return problem


def chunked_problem(layouts: Layouts, options: Options) -> Problem:
    check_tensors(layouts, ("x", "delta", "delta_a", "B", "C"))
    x_axes, group_axes = "batch, nheads, headdim, nchunks, chunk", "batch, ngroups, dstate, nchunks, chunk"
    batch, nheads, headdim, nchunks, chunk = shape_of(layouts, "x", x_axes)
    ngroups, dstate = shape_of(layouts, "B", group_axes)[1:3]
    problem = Problem(
        batch, nchunks * chunk, nheads, headdim, ngroups, dstate, batch, layouts["x"].dtype, False, options
    )
    for name in ("delta", "delta_a"):
        expect(layouts, name, "batch, nheads, nchunks, chunk", (batch, nheads, nchunks, chunk))
    for name in ("B", "C"):
        expect(layouts, name, group_axes, (batch, ngroups, dstate, nchunks, chunk))
    expect_like_x(layouts, x_axes)
    expect_skip(layouts, problem)
    for name in ("initial_state", "final_state"):
        expect_states(layouts, name, problem, pooled=False)
    return problem


def step_problem(layouts: Layouts, options: Options) -> Problem:
    check_tensors(layouts, ("x", "state", "dt", "A", "B", "C"))
    batch, nheads, headdim = shape_of(layouts, "x", "batch, nheads, headdim")
    ngroups, dstate = shape_of(layouts, "B", "batch, ngroups, dstate")[1:]
    problem = Problem(batch, 1, nheads, headdim, ngroups, dstate, batch, layouts["x"].dtype, False, options)
    expect(layouts, "dt", "batch, nheads [, headdim]", (batch, nheads), (batch, nheads, headdim))
    expect(layouts, "A", "nheads [, headdim, dstate]", (nheads,), (nheads, headdim, dstate))
    expect(layouts, "dt_bias", "nheads [, headdim]", (nheads,), (nheads, headdim))
    for name in ("B", "C"):
        expect(layouts, name, "batch, ngroups, dstate", (batch, ngroups, dstate))
    expect(layouts, "state_indices", "batch", (batch,))
    expect_like_x(layouts, "batch, nheads, headdim")
    expect_skip(layouts, problem)
    expect_states(layouts, "state", problem, "state_indices" in layouts)
    return problem
