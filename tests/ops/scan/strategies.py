"""Hypothesis strategies for whole calls."""

import math
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from ssdnumba.accuracy import ORDINARY_OUTPUTS
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dtypes import BFLOAT16, CPU_FLOATS, FLOAT16, GPU_FLOATS, INT32, INT64, accumulation_dtype
from ssdnumba.samples import mamba_inputs
from tests.harness import STYLES, forced_schedule, run

BY_TOKEN = ("x", "dt", "B", "C", "z", "dy", "log_decay")


def log_decays(shape, seed=0):
    """Most are gentle, so that the state still matters many tokens later. A few make it grow."""
    return 0.002 - np.exp(np.random.default_rng(seed).normal(-5, 1.5, shape))


@dataclass
class Scan:
    backend: str
    sizes: dict
    dtypes: dict  # of the tensors that are given
    skip_shape: tuple
    offsets: list | None
    options: dict
    styles: dict
    schedule: tuple
    seed: int
    inputs: dict = field(init=False, repr=False)

    def __post_init__(self):
        random, sizes = np.random.default_rng(self.seed), self.sizes
        inputs = mamba_inputs(**sizes, dtype=np.dtype(np.float64), seed=self.seed)
        if not self.options["dt_softplus"]:
            inputs["dt"], inputs["dt_bias"] = abs(inputs["dt"]) / 16 + 0.01, random.uniform(0, 0.02, sizes["nheads"])
        nseqs = sizes["batch"] if self.offsets is None else len(self.offsets) - 1
        inputs["D"] = random.standard_normal(self.skip_shape)
        inputs["initial_state"] = random.standard_normal((nseqs, sizes["nheads"], sizes["headdim"], sizes["dstate"]))
        inputs["log_decay"] = log_decays(inputs["dt"].shape, self.seed)
        inputs["cu_seqlens"] = np.array(self.offsets)
        self.inputs = {name: inputs[name].astype(dtype) for name, dtype in self.dtypes.items()}

    def run(self, function, inputs=None, **options):
        with forced_schedule(*self.schedule):
            return run(
                function,
                self.backend,
                self.inputs if inputs is None else inputs,
                self.styles,
                **self.options,
                **options,
            )


@st.composite
def labels(draw, batch, seqlen):
    """A `seq_idx` whose values come back, and with padding anywhere."""
    edges = st.integers(0, seqlen) | st.sampled_from([1, 2, 3, 63, 64, 65, 66, 128, seqlen - 1])
    seq_idx = np.empty((batch, seqlen), draw(st.sampled_from([INT32, INT64])))
    for row in seq_idx:
        for start in sorted([0, *draw(st.lists(edges, max_size=6))]):
            row[start:] = draw(st.sampled_from([0, 1, 7, np.iinfo(seq_idx.dtype).max // 2 + 1, -1, -2]))
    return seq_idx


def tokens_of(inputs, tokens):
    return {name: array[:, tokens] if name in BY_TOKEN else array for name, array in inputs.items()}


def float_types(backend):
    return {"cpu": CPU_FLOATS, "portable": GPU_FLOATS, "hopper": (BFLOAT16, FLOAT16)}[backend]


def widths(backend, largest):
    eights = st.one_of(st.sampled_from([64, 128, 32, 80]), st.integers(1, largest // 8).map(lambda n: 8 * n))
    return eights if backend == "hopper" else st.one_of(eights, st.integers(1, 70))


@st.composite
def scans(draw, backend, packed=None, min_tokens=0, ordinary=False):
    """`ordinary` ones have enough outputs for every bound on an L2 error."""
    packed = draw(st.booleans()) if packed is None else packed
    ngroups, dtype = draw(st.integers(1, 2)), draw(st.sampled_from(float_types(backend)))
    sizes = {
        "batch": 1 if packed else draw(st.integers(1, 3)),
        "seqlen": draw(st.one_of(st.integers(min_tokens, 70), st.integers(60, 330), st.sampled_from([64, 128, 256]))),
        "nheads": ngroups * draw(st.integers(1, 4)),
        "headdim": draw(widths(backend, 136)),
        "ngroups": ngroups,
        "dstate": draw(widths(backend, 256)),
    }
    if ordinary:
        sizes |= {name: max(sizes[name], 8) for name in ("headdim", "dstate")}
        sizes["seqlen"] += ceil_div(ORDINARY_OUTPUTS, sizes["headdim"])
    any_float = st.sampled_from(CPU_FLOATS if backend == "cpu" else GPU_FLOATS)
    # Named outright, the Hopper backend rounds B, C and z to x's dtype.
    tile_float = st.just(dtype) if backend == "hopper" or draw(st.integers(0, 3)) else any_float
    dtypes = {"x": dtype, "dt": draw(any_float), "A": draw(any_float), "B": draw(tile_float), "C": draw(tile_float)}
    state_float = st.one_of(st.just(accumulation_dtype(dtype)), any_float)
    optional = {"D": any_float, "z": tile_float, "dt_bias": any_float, "initial_state": state_float}
    for name, choices in (optional | {"log_decay": any_float}).items():
        if draw(st.booleans()):
            dtypes[name] = draw(choices)
    offsets = None
    if packed:
        cuts = draw(st.lists(st.integers(0, sizes["seqlen"]), max_size=6))
        offsets = [0, *sorted(cuts), *draw(st.sampled_from([[sizes["seqlen"]], []][: 1 if ordinary else 2]))]
        dtypes["cu_seqlens"] = draw(st.sampled_from([INT32, INT64]))
    styles = dict.fromkeys(("x", "B", "C", "z"), draw(st.sampled_from(["dense", "sliced", "time-fastest"])))
    styles |= draw(st.dictionaries(st.sampled_from([*dtypes, "out", "dy"]), st.sampled_from(STYLES), max_size=4))
    if packed and draw(st.booleans()):
        styles["cu_seqlens"] = "host"
    options = {
        "dt_softplus": draw(st.booleans()),
        "dt_limit": draw(st.sampled_from([(0.0, math.inf), (0.0211, 0.0803)])),
    }
    skip_shape = sizes["nheads"], *draw(st.sampled_from([(), (1,), (sizes["headdim"],)]))
    schedule = draw(st.sampled_from([2, 3, 5, 16, 132])), draw(st.integers(0, 11))
    return Scan(backend, sizes, dtypes, skip_shape, offsets, options, styles, schedule, draw(st.integers(0, 2**16)))


def _by_token(inputs, change):
    return {
        name: change(name, array).astype(array.dtype) if name in BY_TOKEN else array for name, array in inputs.items()
    }


def repeated(inputs, _):
    """Every rounding then errs the same way."""
    return _by_token(inputs, lambda _, array: np.repeat(array[:, :1], array.shape[1], 1))


def alternating(inputs, random):
    """The terms then cancel, and their errors need not."""
    signs = 1 - 2 * (np.arange(inputs["x"].shape[1]) % 2)[:, None, None]
    return _by_token(repeated(inputs, random), lambda name, array: array * signs if name in ("x", "dy") else array)


def positive(inputs, _):
    """M is then the result itself. The values shrink, so that float16 holds their sums."""
    signed = ("x", "B", "C", "D", "z", "initial_state", "dy", "dfinal_state")
    return {name: (abs(array) / 4).astype(array.dtype) if name in signed else array for name, array in inputs.items()}


def uneven(inputs, random):
    def scaled(name, array):
        return array if array.ndim == 3 else array * 2.0 ** random.integers(-10, 2, (*array.shape[:3], 1))

    return _by_token(inputs, scaled)


def resets(inputs, random):
    """Most tokens forget everything, so the running sums of the log decays grow large."""
    forgets = random.random(inputs["dt"].shape) < np.where(np.arange(inputs["dt"].shape[1]) % 64 < 56, 1, 0.1)[:, None]
    return positive(inputs, random) | {"dt": np.where(forgets, 16, inputs["dt"]).astype(inputs["dt"].dtype)}


PATTERNS = st.sampled_from([repeated, alternating, positive, uneven, resets])
