"""Runs an operation on NumPy inputs on any backend, with NaN around every input, result and workspace."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ssdnumba import reference
from ssdnumba.accuracy import BOUNDS, output_bounds, unit_roundoff, worst_share
from ssdnumba.cli.devices import to_gpu, to_numpy
from ssdnumba.layout import dense_strides
from ssdnumba.ops.scan.plan import convolution, schedule
from ssdnumba.runtime import call
from ssdnumba.runtime.frameworks import AnyProducer, Framework
from tests.criterion import assert_meets_criterion
from tests.ops.scan.recurrence import expected_results, noisy_scans
from tests.producer import CUDA, Producer

PORTABLE = pytest.param("portable", marks=pytest.mark.gpu)
HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)
every_backend = pytest.mark.parametrize("backend", ["cpu", PORTABLE, HOPPER])
gpu_backends = pytest.mark.parametrize("backend", [PORTABLE, HOPPER])
both_devices = pytest.mark.parametrize("backend", ["cpu", PORTABLE])
# For functions that take no `backend`.
cpu_and_default_gpu = pytest.mark.parametrize("backend", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])

INDEX_TENSORS = (
    "cu_seqlens",
    "state_indices",
    "initial_state_indices",
    "checkpoint_offsets",
    "checkpoint_indices",
    "accepted",
    "seq_idx",
)
WRITTEN_TENSORS = ("out", "total", "final_state", "state", "final_conv_state", "conv_state", "log", "buffer")
WRITTEN_TENSORS += ("state_angle", "state_ssm", "state_B", "state_x")
STYLES = ("dense", "sliced", "odd rows", "offset", "time-fastest", "odd time-fastest", "reversed", "spread")
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float type


def _strides_and_start(shape, style):
    """In elements. Axis 1 is the tokens."""
    shape = tuple(max(1, size) for size in shape)
    dense = dense_strides(shape)
    if style in ("sliced", "odd rows") and len(shape) > 2:
        row = dense[1] + 16 if style == "sliced" else (dense[1] + 2) | 1
        return (shape[1] * row, row, *dense[2:]), 8
    if style.endswith("time-fastest") and len(shape) > 2:
        line = shape[1] | 1 if style.startswith("odd") else shape[1] + -shape[1] % 8
        batch, *others, _ = dense_strides((shape[0], *shape[2:], line))
        return (batch, 1, *others), 0
    if style == "reversed":
        return tuple(-stride for stride in dense), int(np.prod(shape)) - 1
    if style == "spread":
        return tuple(2 * stride for stride in dense), 0
    return dense, 4 * (style == "offset")


class Guarded:
    """A tensor in the middle of poisoned memory."""

    def __init__(self, shape, dtype, on_gpu, style="dense", values=None):
        strides, start = _strides_and_start(shape, style)
        if values is not None:  # keep a broadcast as one
            strides = tuple(
                ours if theirs or not values.size else 0 for ours, theirs in zip(strides, values.strides, strict=True)
            )
        reach = start + sum(max(0, (size - 1) * stride) for size, stride in zip(shape, strides, strict=True)) + 1
        self._offset = GUARD_BYTES + start * dtype.itemsize
        self._form = shape, dtype, tuple(stride * dtype.itemsize for stride in strides)
        self._before = np.full(2 * GUARD_BYTES + reach * dtype.itemsize, POISON, np.uint8)
        if values is not None:
            self._window(self._before)[...] = values
        self._memory = to_gpu(self._before) if on_gpu else self._before.copy()
        if on_gpu:
            self.address = self._memory.address + self._offset
            self.tensor = Producer(self._memory.address, self._offset, shape, strides, dtype, (CUDA, 0), self._memory)
        else:
            self.tensor = self._window(self._memory)
            self.address = self.tensor.ctypes.data

    def _window(self, memory):
        shape, dtype, strides = self._form
        return np.ndarray(shape, dtype, memory, self._offset, strides)

    def collect(self, name, may_change):
        """The values now. Fails if any other byte has changed."""
        after = to_numpy(self._memory).copy()
        values = self._window(after).copy()
        if may_change:
            self._window(after)[...] = self._window(self._before)
        assert np.array_equal(after, self._before), (
            f"memory {'around' if may_change else 'in or around'} {name} was written"
        )
        return values


def run(function, backend, inputs, styles=None, **options):
    """Returns the results as NumPy arrays. Written tensors among `inputs` are updated.

    `styles` gives each tensor's strides, or "host" to leave it on the CPU. An array given twice is placed once.
    """
    on_gpu, styles, placed, allocated = backend != "cpu", styles or {}, {}, []
    for name, array in inputs.items():
        style = styles.get(name, "dense")
        placed.setdefault(id(array), Guarded(array.shape, array.dtype, on_gpu and style != "host", style, array))

    def guarded_empty(_, shape, dtype):
        allocated.append(Guarded(shape, dtype, on_gpu))
        return allocated[-1].tensor, allocated[-1].address

    if backend not in ("auto", "cpu"):
        options["backend"] = backend
    written = {
        id(inputs[name]) for name in WRITTEN_TENSORS if name in inputs and (name != "total" or "dy" not in inputs)
    }
    try:
        with mock.patch.object(AnyProducer if on_gpu else Framework, "empty", guarded_empty):
            results = function(**{name: placed[id(array)].tensor for name, array in inputs.items()}, **options)
    except Exception:
        for name, array in inputs.items():
            placed[id(array)].collect(f"{name}, before the error,", may_change=False)
        raise
    values = {id(guarded.tensor): guarded.collect("a result or the workspace", True) for guarded in allocated}
    for name, array in inputs.items():
        now = values[id(placed[id(array)].tensor)] = placed[id(array)].collect(name, id(array) in written)
        if id(array) in written:
            array[...] = now
    if not isinstance(results, tuple):
        return None if results is None else values[id(results)]
    found = [None if result is None else values[id(result)] for result in results]
    return type(results)(*found) if hasattr(results, "_fields") else tuple(found)


@contextlib.contextmanager
def forced_schedule(multiprocessors, pick):
    """Plan for a smaller GPU, so that small inputs get cuts. `pick` is an index or a test for the candidates."""

    def choose(problem, bundlings, *rest):
        found = schedule.candidates(problem, [each._replace(resident=multiprocessors) for each in bundlings], *rest)
        return next(filter(pick, found)) if callable(pick) else found[pick % len(found)]

    def choose_shares(*sizes, choose=schedule.choose_shares):
        return choose(*sizes[:-1], multiprocessors)

    call.forget_plans()
    try:
        with mock.patch.multiple(schedule, choose_schedule=choose, choose_shares=choose_shares):
            yield
    finally:
        call.forget_plans()


@contextlib.contextmanager
def convolving(on_chip):
    """Where the mixers inside convolve x, at any size. The scan must be able to."""
    call.forget_plans()
    try:
        with mock.patch.object(convolution, "pays", return_value=on_chip) as pays:
            yield
    finally:
        call.forget_plans()
    assert pays.called


def absolute_scan(inputs, **options):
    """The same scan with nothing that can cancel."""
    return reference.Scan.of(**inputs, **options).absolute().run()


def assert_matches_reference(results, inputs, is_ordinary=True, **options):
    """Every element is within its bound. If the values are independent, each head's L2 error meets the criterion."""
    inputs = {name: array for name, array in inputs.items() if name not in WRITTEN_TENSORS}
    scan, x = reference.Scan.of(**inputs, **options), inputs["x"]
    runs = noisy_scans(expected_results, inputs, options)
    bounds = output_bounds(scan, x.dtype, [x.dtype if result is None else result.dtype for result in results])
    for name, axis, got, want, bound in zip(("y", "final state"), (2, 1), results, scan.run(), bounds, strict=True):
        if got is not None:
            assert got.shape == want.shape
            assert (share := worst_share(got, want, bound)) <= 1, f"{name}: {share:.2f} times an element's bound"
            if is_ordinary:
                assert_meets_criterion(got, want, BOUNDS[x.dtype].outputs, runs, name, axis)


def assert_same_bits(first, second):
    assert first.dtype == second.dtype
    assert not first.size or first.tobytes().strip(bytes([POISON])), "nothing wrote the result"
    np.testing.assert_array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{second.itemsize}"))


def assert_rounded_once(got, want, scale=None):
    """To `got`'s dtype, after float32 arithmetic on values of the size `scale`."""
    scale, precision = abs(want).max(initial=1) if scale is None else scale, ml_dtypes.finfo(got.dtype)
    bound = abs(want) * unit_roundoff(got.dtype) + 64 * 2.0**-24 * scale + float(precision.smallest_subnormal)
    assert got.shape == want.shape
    assert (share := worst_share(got, want, bound)) <= 1, f"{share:.2f} times an element's bound"


def in_float64(inputs):
    return {name: array if name in INDEX_TENSORS else array.astype(np.float64) for name, array in inputs.items()}


def assert_is_the_derivative(gradients, function, inputs, cotangents, **options):
    """Against central differences of a reference function, in a random direction for each input."""
    step = 1e-6

    def loss(**changed):
        results = function(**inputs | changed, **options)
        results = results if isinstance(results, tuple) else (results,)
        return sum((result * weight).sum() for result, weight in zip(results, cotangents, strict=True))

    differentiable = inputs.keys() - {*INDEX_TENSORS, "mask"}
    assert {name for name, each in gradients._asdict().items() if each is not None} == differentiable
    for name in differentiable:
        direction = np.random.default_rng(len(name)).standard_normal(inputs[name].shape)
        ahead, behind = (loss(**{name: inputs[name] + sign * step * direction}) for sign in (1, -1))
        assert (getattr(gradients, name) * direction).sum() == pytest.approx(
            (ahead - behind) / (2 * step), 1e-5, 1e-5
        ), name
