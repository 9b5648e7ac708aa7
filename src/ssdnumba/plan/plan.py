"""What a call will do, as `explain` shows it."""

from dataclasses import dataclass, field

from ssdnumba.dtypes import DType
from ssdnumba.errors import ArgumentError
from ssdnumba.problem import Problem
from ssdnumba.runtime.language import Kernel
from ssdnumba.runtime.steps import Launch, Step

INDEX_LIMIT = 2**31 - 2**12  # kernels count in 32 bits, and look a few tiles ahead

Results = dict[str, tuple[tuple[int, ...], DType]]


@dataclass(frozen=True)
class Plan:
    """Print it to see the backend and why, each kernel, the workspace and any copy."""

    backend: str
    reason: str
    steps: tuple[Step, ...] = ()
    workspace_bytes: int = 0
    results: Results = field(default_factory=dict)  # the tensors that the call allocates
    problem: Problem | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def __str__(self) -> str:
        steps = [f"  {step}" for step in self.steps]
        return "\n".join([f"backend {self.backend}: {self.reason}", *steps, f"  workspace: {self.workspace_bytes} B"])


def check_countable(count: int, what: str) -> None:
    if count > INDEX_LIMIT:
        raise ArgumentError(f"this call has {count:,} {what}; the GPU kernels can index at most {INDEX_LIMIT:,}")
