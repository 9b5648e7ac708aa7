"""The mixer's tensors and options."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ssdnumba.errors import ArgumentError
from ssdnumba.spec.args import Arg, Indices, Kept, Output, gradients_of
from ssdnumba.spec.common import (
    ACCEPTED,
    BUFFER,
    CU_SEQLENS,
    MASK,
    POOL_INDICES,
    READ_ROWS,
    SAVED_STATES,
    SEQ_IDX,
    SKIP,
    WRITTEN_ROWS,
    check_groups,
    check_heads,
    check_width,
    count_sequences,
    state_length,
)
from ssdnumba.spec.op_spec import Derivation, OpSpec, Shapes, Sizes
from ssdnumba.spec.options import NO_LIMIT, Activation, Backend, Epsilon, Flag, Limits, OptionalSize, Size


class MixerOptions(NamedTuple):
    headdim: Size
    ngroups: Size = 1
    dt_limit: Limits = NO_LIMIT
    activation: Activation = "silu"
    eps: Epsilon = 1e-5
    group_size: OptionalSize = None
    norm_before_gate: Flag = False
    backend: Backend = None
    batch_invariant: Flag = False
    return_final_state: Flag = True
    A_is_log: Flag = False


class FlushOptions(NamedTuple):
    backend: Backend = None
    A_is_log: Flag = False


class MixerGradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    zxbcdt: Any
    conv_weight: Any
    conv_bias: Any
    A: Any
    D: Any
    dt_bias: Any
    norm_weight: Any
    initial_conv_state: Any
    initial_state: Any


def _dstate(sizes: Sizes, _: Shapes, options: MixerOptions) -> Any:
    return (sizes["channels"] - sizes["nheads"] * options.headdim) // (2 * options.ngroups)


def _check(sizes: Sizes, options: MixerOptions) -> None:
    inner, channels, nheads = sizes["inner"], sizes["channels"], sizes["nheads"]
    if channels <= inner or (channels - inner) % (2 * options.ngroups):
        raise ArgumentError(
            f"conv_weight has {channels} channels; {nheads} heads of {options.headdim} for x,"
            f" and then {options.ngroups} groups each of B and C, are needed"
        )
    if sizes["row"] != inner + channels + nheads:
        raise ArgumentError(
            f"zxbcdt has rows of {sizes['row']}; {inner + channels + nheads} are needed:"
            f" {inner} of z, conv_weight's {channels} channels, and {nheads} of dt"
        )
    check_heads(sizes, options)
    check_width(sizes, options)
    check_groups(inner, options.group_size)


_PARAMETERS = (
    Arg("conv_weight", "channels width | channels 1 width"),
    Arg("conv_bias", "channels", optional=True),
    Arg("A", "nheads"),
    SKIP,
    Arg("dt_bias", "nheads", optional=True),
    Arg("norm_weight", "inner", optional=True),
)
_STATE_AXES, _FINAL_CONV_AXES = "nseqs nheads headdim dstate", "nseqs channels final_length"
_INPUTS = (
    Arg("zxbcdt", "batch seqlen row", autocast=True),
    *_PARAMETERS,
    Arg("initial_conv_state", "nseqs channels initial_length", optional=True, rows=READ_ROWS),
    Arg("initial_state", _STATE_AXES, optional=True, rows=READ_ROWS),
    CU_SEQLENS,
    SEQ_IDX,
    MASK,
)
_SIZES: dict[str, Derivation] = {
    "headdim": lambda sizes, shapes, options: options.headdim,
    "ngroups": lambda sizes, shapes, options: options.ngroups,
    "inner": lambda sizes, shapes, options: sizes["nheads"] * options.headdim,
    "dstate": _dstate,
}
_SEQUENCES = _SIZES | {"nseqs": count_sequences, "initial_length": state_length("initial_conv_state")}
_final = partial(Output, rows=WRITTEN_ROWS, any_float=True, flag="return_final_state")
_mixer = partial(OpSpec, options=MixerOptions, check=_check, leader="zxbcdt")

FORWARD = _mixer(
    "mixer",
    (*_INPUTS, *POOL_INDICES),
    (
        Output("out", "batch seqlen inner"),
        _final("final_conv_state", _FINAL_CONV_AXES, may_be="initial_conv_state"),
        _final("final_state", _STATE_AXES, dtype="accumulation", may_be="initial_state"),
    ),
    derived=_SEQUENCES | {"final_length": state_length("final_conv_state")},
)
BACKWARD = _mixer(
    "mixer_backward",
    (
        *_INPUTS,
        Arg("dy", "batch seqlen inner"),
        Arg("dfinal_conv_state", _FINAL_CONV_AXES, optional=True),
        Arg("dfinal_state", _STATE_AXES, optional=True),
    ),
    gradients_of(MixerGradients._fields),
    derived=_SEQUENCES | {"final_length": state_length("dfinal_conv_state")},
    returns=MixerGradients,
)
_KEPT = SAVED_STATES, Kept("saved_y", "kept_rows seqlen inner")
SAVING, FROM_SAVED = FORWARD.keeping("mixer_saving", *_KEPT), BACKWARD.taking("mixer_backward_from_saved", *_KEPT)
_POOLS = (
    Indices("state_indices", "batch"),
    Arg("conv_state", "batch channels length", rows=WRITTEN_ROWS, written=True),
    Arg("state", "batch nheads headdim dstate", rows=WRITTEN_ROWS, written=True),
)
FLUSH = OpSpec(
    "mixer_flush",
    (*_POOLS, replace(BUFFER, optional=False), Arg("A", "nheads"), ACCEPTED),
    (),
    FlushOptions,
    leader="state",
    returns=lambda: None,
)
STEP = _mixer(
    "mixer_step",
    (
        Arg("zxbcdt", "batch row | batch tokens row"),
        *_PARAMETERS,
        *_POOLS,
        BUFFER,
        ACCEPTED,
    ),
    (Output("out", "batch inner | batch tokens inner"),),
    derived=_SIZES | {"length": state_length("conv_state")},
)
