"""One head at the two ends of its sequence, where the states come in and go out."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device
from ssdnumba.dsl.tiles.sequences import Extent, extent_of
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of, vector_of
from ssdnumba.ops.mamba3.kernels.config import Scan
from ssdnumba.ops.mamba3.kernels.terms import load_weights

BATCH = Count(16)  # loads that a thread has in flight


class Head(NamedTuple):
    """Of one sequence."""

    scan: Scan
    sequence: int
    head: int
    extent: Extent

    @device
    def has_tokens(self) -> bool:
        return self.extent.start < self.extent.stop

    @device
    def first_weight(self) -> float:
        """What the first token gives the initial x and k."""
        return load_weights(self.scan.inputs, self.extent.batch, self.extent.start, self.head, self.has_tokens())[1]

    @device
    def last_token(self, tensor: Tensor, head: int, width: int) -> Matrix:
        return tokens_of(tensor, self.extent.batch, self.extent.stop - 1, int(self.has_tokens()), head, width)

    @device
    def vector(self, tensor: Tensor, width: int) -> Matrix:
        return vector_of(tensor, self.sequence, self.head, width)

    @device
    def matrix(self, ssm: Tensor) -> Matrix:
        address = ssm.at(self.sequence, self.head, 0, 0)
        rows = self.scan.dims.headdim if ssm.present() else 0
        return Matrix(address, ssm.dtype, ssm.strides[2], ssm.strides[3], rows, self.scan.dims.dstate)


@device
def head_of_block(scan: Scan) -> Head:
    sequence, head = cuda.blockIdx.x // scan.dims.nheads, cuda.blockIdx.x % scan.dims.nheads
    return Head(scan, sequence, head, extent_of(scan.sequences, sequence))
