"""The tensors and options of a pool's calls. Indices have the names that they have in the mixer."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ssdnumba.errors import ArgumentError
from ssdnumba.ops.mixer.plan import MIXER_FLUSH, MIXER_STEP
from ssdnumba.spec.args import Arg, Indices, Kept, Output, Sources
from ssdnumba.spec.common import ACCEPTED, BUFFER, CU_SEQLENS, POOL_INDICES, WRITTEN_ROWS, count_sequences
from ssdnumba.spec.op_spec import OpSpec, Sizes
from ssdnumba.spec.options import Backend, BackendOnly, FloatType, OptionalFloatName, OptionalSize, Size


class NewOptions(NamedTuple):
    rows: Size
    headdim: Size
    ngroups: Size
    state_dtype: FloatType
    max_tokens: Size
    dtype: OptionalFloatName = None
    group_size: OptionalSize = None
    backend: Backend = None


def _check_inputs(sizes: Sizes, _: Any) -> None:
    if sizes["inputs"] < sizes["length"]:
        raise ArgumentError(
            f"conv_state has a length of {sizes['inputs']}; at least width - 1 = {sizes['length']} is needed"
        )


_MIXER = MIXER_STEP.spec
WEIGHTS = tuple(_MIXER.args[name] for name in ("conv_weight", "conv_bias", "A", "D", "dt_bias", "norm_weight"))
_SIZES = {name: _MIXER.derived[name] for name in ("headdim", "ngroups", "inner", "dstate")}
_ROWS = Indices("state_indices", "batch", optional=False)
_FROM_ROWS = Sources("initial_state_indices", "batch", pool="states", optional=False)
# The convolution's kernels run along the channels.
_OWN = (
    Arg("conv_states", "pool length channels", rows=WRITTEN_ROWS, written=True),
    Arg("states", "pool nheads headdim dstate", rows=WRITTEN_ROWS, written=True),
    replace(BUFFER, optional=False),
)
_A = Arg("A", "nheads")

NEW = OpSpec(
    "MixerPool",
    WEIGHTS,
    tuple(Kept(arg.name, arg.axes) for arg in _OWN),
    NewOptions,
    _SIZES | {"row": lambda sizes, shapes, options: sizes["inner"] + sizes["channels"] + sizes["nheads"]},
    _MIXER.check,
    leader="conv_weight",
)
_mixing = partial(OpSpec, options=_MIXER.options, check=_MIXER.check, leader="zxbcdt")
PREFILL = _mixing(
    "pool_prefill",
    (
        Arg("zxbcdt", "batch seqlen row"),
        *WEIGHTS,
        CU_SEQLENS,
        replace(_ROWS, axes="nseqs"),
        replace(_FROM_ROWS, axes="nseqs", optional=True, in_place=True),
        *(arg for arg in POOL_INDICES if arg.name.startswith("checkpoint")),
        *_OWN,
    ),
    (Output("out", "batch seqlen inner"),),
    derived=_SIZES | {"nseqs": count_sequences},
)
STEP = _mixing("pool_step", (_MIXER.args["zxbcdt"], *WEIGHTS, _ROWS, *_OWN), _MIXER.outputs, derived=_SIZES)
ACCEPT = OpSpec(
    "pool_accept",
    (_ROWS, replace(ACCEPTED, optional=False), *_OWN),
    (),
    BackendOnly,
    leader="states",
    returns=lambda: None,
)
# A leads, since the pool's own tensors may not be of the caller's framework.
_moving = partial(OpSpec, options=MIXER_FLUSH.spec.options, leader="A")
COPY = _moving("pool_copy", (_A, _FROM_ROWS, _ROWS, *_OWN), (), returns=lambda: None)
READ = _moving(
    "pool_read",
    (_A, replace(_FROM_ROWS, name="state_indices"), *(replace(arg, rows=()) for arg in _OWN)),
    (
        Output("conv_state", "batch channels length", dtype_from=("conv_states",)),
        Output("state", "batch nheads headdim dstate", dtype_from=("states",)),
    ),
)
WRITE = _moving(
    "pool_write",
    (_A, _ROWS, *_OWN, Arg("conv_state", "batch channels inputs"), Arg("state", "batch nheads headdim dstate")),
    (),
    check=_check_inputs,
    returns=lambda: None,
)
