"""Fills in the parameter records that Mamba-3's kernels share."""

from ssdnumba.ops.mamba3.kernels.config import Dims, Inputs, State
from ssdnumba.ops.mamba3.spec import parts_of
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.spec.op_spec import Sizes


def dims_of(sizes: Sizes) -> Dims:
    heads_per_group = sizes["nheads"] // sizes["ngroups"]
    return Dims(sizes["nheads"], heads_per_group, sizes["headdim"], sizes["dstate"], sizes["nangles"])


def inputs_of(operands: Operands) -> Inputs:
    return Inputs._make(tensor_of(operands.get(name)) for name in Inputs._fields)


def state_of(operands: Operands, name: str) -> State:
    return State._make(tensor_of(operands.get(part)) for part in parts_of(name))
