"""Mamba-3's tensors and options."""

from functools import partial
from typing import Any, NamedTuple

from ssdnumba.errors import ArgumentError
from ssdnumba.spec.args import Arg, Indices, Output, gradients_of
from ssdnumba.spec.common import CU_SEQLENS, SKIP, WRITTEN_ROWS, check_heads, count_sequences
from ssdnumba.spec.op_spec import OpSpec, Sizes
from ssdnumba.spec.options import Backend, BackendOnly, Flag


class Mamba3State(NamedTuple):
    """Each starts with the axes (nseqs, nheads)."""

    angle: Any  # (nangles,), in [0, 2 pi)
    ssm: Any  # (headdim, dstate)
    B: Any  # (dstate,): the last token's k
    x: Any  # (headdim,): the last token's x


class Mamba3Gradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    dt: Any
    log_decay: Any
    B: Any
    C: Any
    trap: Any
    angles: Any
    B_bias: Any
    C_bias: Any
    D: Any
    z: Any
    initial_state: Mamba3State | None


class Options(NamedTuple):
    backend: Backend = None
    batch_invariant: Flag = False
    return_final_state: Flag = True


def parts_of(state: str) -> tuple[str, ...]:
    return tuple(f"{state}_{field}" for field in Mamba3State._fields)


def _state(name: str, first: str, kind: Any = Arg, **traits: Any) -> tuple[Any, ...]:
    axes = "nangles", "headdim dstate", "dstate", "headdim"
    return tuple(kind(part, f"{first} nheads {own}", **traits) for part, own in zip(parts_of(name), axes, strict=True))


def _inputs(tokens: str) -> tuple[Arg, ...]:
    return (
        Arg("x", f"{tokens} nheads headdim", autocast=True),
        Arg("dt", f"{tokens} nheads"),
        Arg("log_decay", like="dt"),
        Arg("B", f"{tokens} ngroups dstate", autocast=True),
        Arg("C", like="B", autocast=True),
        Arg("trap", like="dt"),
        Arg("angles", f"{tokens} nheads nangles | {tokens} 1 nangles"),
        Arg("B_bias", "nheads dstate", optional=True),
        Arg("C_bias", "nheads dstate", optional=True),
        SKIP,
        Arg("z", like="x", optional=True, autocast=True),
    )


def _check(sizes: Sizes, options: Any) -> None:
    check_heads(sizes, options)
    if 2 * sizes["nangles"] > sizes["dstate"]:
        raise ArgumentError(
            f"angles has {sizes['nangles']} for each token; each turns two of B's {sizes['dstate']} channels,"
            f" so at most {sizes['dstate'] // 2} are needed"
        )


def _state_or_none(*parts: Any) -> Mamba3State | None:
    return None if parts[0] is None else Mamba3State(*parts)


_INITIAL = parts_of("initial_state")
_INPUTS = (*_inputs("batch seqlen"), *_state("initial_state", "nseqs", optional=True, needs=_INITIAL), CU_SEQLENS)
_scan = partial(OpSpec, options=Options, derived={"nseqs": count_sequences}, check=_check)

FORWARD = _scan(
    "mamba3",
    _INPUTS,
    (Output("out", like="x"), *_state("final_state", "nseqs", Output, dtype="accumulation", flag="return_final_state")),
    tuples={"initial_state": Mamba3State},
    returns=lambda y, *final: (y, _state_or_none(*final)),
)
BACKWARD = _scan(
    "mamba3_backward",
    (Arg("dy", like="x"), *_state("dfinal_state", "nseqs", optional=True), *_INPUTS),
    gradients_of((*Mamba3Gradients._fields[:-1], *_INITIAL)),
    tuples={"initial_state": Mamba3State, "dfinal_state": Mamba3State},
    returns=lambda *found: Mamba3Gradients._make((*found[:-4], _state_or_none(*found[-4:]))),
)
STEP = OpSpec(
    "mamba3_step",
    (*_inputs("batch"), Indices("state_indices", "batch"), *_state("state", "batch", rows=WRITTEN_ROWS, written=True)),
    (Output("out", like="x"),),
    BackendOnly,
    check=_check,
    tuples={"state": Mamba3State},
)
