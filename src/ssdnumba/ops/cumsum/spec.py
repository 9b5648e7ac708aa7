"""The tensors of `cumsum`."""

from typing import NamedTuple

from ssdnumba.spec.args import Arg, Output
from ssdnumba.spec.op_spec import OpSpec


class NoOptions(NamedTuple):
    pass


SUMS = OpSpec("cumsum", (Arg("a", "... length"),), (Output("out", like="a", dtype="float32"),), NoOptions, leader="a")
