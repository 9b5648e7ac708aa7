"""Plans what `seq_idx` needs in every operation. Kernels read marks, which a composed plan makes only once."""

from dataclasses import replace

import numpy as np

from ssdnumba.dsl.language import F32
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import SCALAR, Vector
from ssdnumba.dtypes import FLOAT32, INT32
from ssdnumba.layout import ALIGNMENT
from ssdnumba.numerics import Arrays
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.kernels.config import (
    DOCUMENT_START,
    PADDING_MARK,
    CopyWithoutPadding,
    CopyWithoutPaddingArguments,
    MarkDocuments,
    MarkDocumentsArguments,
)
from ssdnumba.plan.operand import Operand, Operands, common_vector, tensor_of
from ssdnumba.plan.operation import can_start_early

_ANY_BITS = Vector(F32, ALIGNMENT // F32.size)  # one variant moves every dtype


def _mark_on_cpu(arrays: Arrays) -> None:
    labels, marks = arrays["seq_idx"], arrays["marks"]
    marks[...] = np.where(np.diff(labels, prepend=labels[:, :1]) != 0, DOCUMENT_START, 0)
    marks[labels < 0] = PADDING_MARK


def with_marks(builder: Builder, operands: Operands) -> Operands:
    """With `marks` and `document_starts`, as `MarkDocumentsArguments` has them, in place of any `seq_idx`."""
    others = dict(operands)
    seq_idx = others.pop("seq_idx", None)
    if seq_idx is None or not seq_idx.size:
        return others
    tokens = seq_idx.size
    marks, starts = builder.scratch(seq_idx.shape, FLOAT32), builder.scratch((ceil_div(tokens, WARP),), INT32)
    if builder.on_cpu:
        builder.call_on_host(_mark_on_cpu, {"seq_idx": seq_idx, "marks": marks})
    else:
        check_countable(tokens, "tokens in seq_idx")
        kernel = MarkDocuments(can_start_early(builder))
        arguments = MarkDocumentsArguments(tensor_of(seq_idx), marks.address, starts.address, seq_idx.shape[1], tokens)
        builder.launch("where each document starts", kernel, ceil_div(tokens, kernel.threads), arguments)
    return others | {"marks": marks, "document_starts": starts}


def _copy_on_cpu(takes_marks: bool, arrays: Arrays) -> None:
    target, marks = arrays["target"], arrays["marks"]
    target[...] = arrays["source"]
    target[marks == PADDING_MARK] = 0
    if takes_marks:
        target[marks != 0] = marks[marks != 0, None]


def without_padding(
    builder: Builder, name: str, operand: Operand, marks: Operand, takes_marks: bool = False
) -> Operand:
    """A dense copy of a (batch, token, head [, channel]) tensor, with zeros where it has padding.

    In a copy of log decays that `takes_marks`, a token with a mark has that instead, and so forgets the state.
    """
    copy = builder.scratch(operand.shape, operand.dtype)
    if builder.on_cpu:
        builder.call_on_host(_copy_on_cpu, {"source": operand, "target": copy, "marks": marks}, takes_marks)
        return copy
    tensors = [each if len(each.shape) == 4 else each.unflattened(1, each.shape[2]) for each in (operand, copy)]
    _, seqlen, heads, channels = tensors[0].shape
    count = 1 if takes_marks else common_vector(tensors, ALIGNMENT // operand.dtype.itemsize, channels).count
    source, target = (
        tensor_of(replace(each, strides=(*each.strides[:3], count * each.strides[3]))) for each in tensors
    )
    kernel = CopyWithoutPadding(SCALAR if count == 1 else _ANY_BITS)
    arguments = CopyWithoutPaddingArguments(
        source, target, marks.address, seqlen, marks.size, heads, channels // count, int(takes_marks)
    )
    builder.launch(
        f"copy of {name} without its padding", kernel, ceil_div(marks.size, kernel.threads // WARP), arguments
    )
    return copy
