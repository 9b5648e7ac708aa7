"""Plans the launch that adds up partial results."""

from dataclasses import replace

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dtypes import FLOAT32
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.copies import copy
from ssdnumba.plan.kernels.config import AddRows, AddRowsArguments, RowSum
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.operation import can_start_early


def add_rows(builder: Builder, sources: Operands, targets: Operands, rows: int) -> None:
    """Up to three dense float32 sources, each by the name of the target that gets its sum."""
    strided = {name: builder.scratch(targets[name].shape, FLOAT32) for name in sources if not targets[name].is_dense}
    sums, ways = [], min(64, 1 << (rows // 8).bit_length())
    for name, source in sources.items():
        target = strided.get(name, targets[name])
        check_countable(target.size, f"elements in {name}")
        flat = tensor_of(replace(target, shape=(target.size,), strides=(1,)))
        sums.append(RowSum(source.address, flat, target.size))
    blocks = ceil_div(max(each.columns for each in sums), AddRows.threads // ways)
    first, second, third = (sums * 3)[:3]  # no block takes the repeats
    arguments = AddRowsArguments((first, second, third), blocks, rows, ways)
    builder.launch(
        f"the sums of {', '.join(sources)}", AddRows(can_start_early(builder)), blocks * len(sums), arguments
    )
    for name, dense in strided.items():
        copy(builder, f"copy of {name} to strides {targets[name].strides}", dense, targets[name])
