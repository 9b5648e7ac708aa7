"""Plans the repacks that give a kernel the strides and the dtype it needs, and fills with zeros."""

import math
from dataclasses import replace

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div, round_up
from ssdnumba.dtypes import DType
from ssdnumba.layout import ALIGNMENT
from ssdnumba.numerics import Arrays
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.kernels.config import Plane, Repack, RepackArguments
from ssdnumba.plan.operand import Operand, tensor_of
from ssdnumba.runtime.launches import Clear

RANK = 5


def _axes_by_speed(operand: Operand) -> list[int]:
    """The densest axis first, and those that go nowhere last."""
    return sorted(range(RANK), key=lambda axis: abs(operand.byte_strides[axis]) or math.inf)


def _plane(operand: Operand, outer: list[int], slow: int, fast: int) -> Plane:
    strides, shape = operand.byte_strides, operand.shape
    return Plane(tensor_of(operand.permuted(*outer)), strides[slow], strides[fast], shape[slow], shape[fast])


def _copy_on_cpu(arrays: Arrays) -> None:
    arrays["target"][...] = arrays["source"]


def copy(builder: Builder, purpose: str, source: Operand, target: Operand) -> None:
    if builder.on_cpu:
        builder.call_on_host(_copy_on_cpu, {"source": source, "target": target})
        return
    if len(source.shape) > RANK:
        for index in range(source.shape[0]):
            copy(builder, purpose, source.indexed(index), target.indexed(index))
        return
    source, target = source.with_rank(RANK), target.with_rank(RANK)
    read_along, written_along = _axes_by_speed(source)[0], _axes_by_speed(target)[0]
    transposes = read_along != written_along
    # Without a transposition the second axis is free, and the longest wastes the least of a tile.
    others = sorted(set(range(RANK)) - {read_along}, key=lambda axis: -min(TILE, source.shape[axis]))
    across = written_along if transposes else others[0]
    outer = [axis for axis in range(RANK) if axis not in (read_along, across)]
    arguments = RepackArguments(
        _plane(source, outer, across, read_along),
        _plane(target, outer, read_along, across) if transposes else _plane(target, outer, across, read_along),
        int(transposes),
        (source.shape[outer[1]], source.shape[outer[2]]),
    )
    blocks = math.prod(size if axis in outer else ceil_div(size, TILE) for axis, size in enumerate(source.shape))
    builder.launch(purpose, Repack(ELEMENTS[source.dtype], ELEMENTS[target.dtype]), blocks, arguments)


def _clear_on_cpu(arrays: Arrays) -> None:
    arrays["target"][...] = 0


def clear(builder: Builder, purpose: str, dense: Operand) -> None:
    if builder.on_cpu:
        builder.call_on_host(_clear_on_cpu, {"target": dense})
    elif dense.size:
        builder.launches.append(Clear(purpose, dense.address, dense.size * dense.dtype.itemsize))


def scratch_along(builder: Builder, shape: tuple[int, ...], dtype: DType, axis: int) -> Operand:
    """Workspace that is dense along `axis`, with every line aligned."""
    order = [other for other in range(len(shape)) if other != axis]
    line = round_up(shape[axis], ALIGNMENT // dtype.itemsize)
    padded = builder.scratch((*(shape[other] for other in order), line), dtype)
    return replace(padded.permuted(*map([*order, axis].index, range(len(shape)))), shape=shape)


def repacked(builder: Builder, name: str, source: Operand, dtype: DType, axis: int) -> Operand:
    target = scratch_along(builder, source.shape, dtype, axis)
    why = f"from {source.dtype} to {dtype}" if source.dtype != dtype else f"from strides {source.strides}"
    copy(builder, f"copy of {name} {why}", source, target)
    return target
