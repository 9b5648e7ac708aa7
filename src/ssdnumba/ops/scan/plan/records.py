"""Fills in the parameter records that both GPU backends take."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from ssdnumba.dsl.tiles.phases import Phases, Rotation, starts_offset
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div
from ssdnumba.dsl.tiles.tensor import DtParams, Tensor
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.kernels.arguments import Heads
from ssdnumba.ops.scan.kernels.hopper.config import Convolution, ConvolvingChunkScan
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.sequences import most_pieces

_CONVOLUTION = "conv_weight", "conv_bias", "initial_conv_state", "convolved_x"


def heads_of(problem: Problem) -> Heads:
    per_head = ceil_div(problem.headdim, TILE)
    return Heads(problem.headdim, problem.dstate, per_head, per_head * problem.nheads // problem.ngroups)


def head_tile_count(problem: Problem) -> int:
    return problem.nheads * ceil_div(problem.headdim, TILE)


def by_channel(saved: Operand | None) -> Operand | None:
    """Saved states as (slot, channel, head, dstate), so that kernels find their tiles as they do those of tokens."""
    return saved and saved.permuted(0, 2, 1, 3)


@functools.lru_cache(64)
def _in_float32(limits: tuple[float, float]) -> list[float]:
    with np.errstate(over="ignore"):
        return list(map(float, np.array(limits, FLOAT32)))


def dt_params_of(operands: Operands, options: Any) -> DtParams:
    dt, A, bias, log_decay = (tensor_of(operands.get(name)) for name in ("dt", "A", "dt_bias", "log_decay"))
    lower, upper = _in_float32(options.dt_limit)
    return DtParams(dt, A, bias, log_decay, int(options.dt_softplus), lower, upper)


def phases_of(records: Operand) -> Phases:
    """They are (batch, head, chunk, element)."""
    first, size = starts_offset(0, records.dtype.itemsize), records.dtype.itemsize
    return Phases(tensor_of(records), (records.shape[3] * size - first) // (starts_offset(1, size) - first))


def rotation_of(operands: Operands) -> Rotation:
    return Rotation(
        phases_of(operands["records"]), tensor_of(operands.get("B_bias")), tensor_of(operands.get("C_bias"))
    )


def rotates(operands: Collection[str]) -> bool:
    return "records" in operands


def convolution_of(operands: Operands, problem: Problem, initial_rows: Tensor) -> Convolution:
    x, weight, bias, convolved = (
        tensor_of(operands.get(name)) for name in ("x", "conv_weight", "conv_bias", "convolved_x")
    )
    initial, places = operands.get("initial_conv_state"), ConvolvingChunkScan.width - 1
    window = initial and initial.split(initial.shape[2] - places, places)[1]
    pool = initial.shape[0] if initial else 0
    return Convolution(x, weight, bias, tensor_of(window), initial_rows, pool, problem.row_tokens, convolved)


def convolves(operands: Collection[str]) -> bool:
    return "conv_weight" in operands


def has_prologue(operands: Collection[str]) -> bool:
    return rotates(operands) or convolves(operands)


def without_convolution(operands: Operands) -> Operands:
    return {name: operand for name, operand in operands.items() if name not in _CONVOLUTION}


def interval_count(problem: Problem, length: int) -> int:
    return most_pieces(length, problem.batch, problem.seqlen, problem.nseqs if problem.packed else None)
