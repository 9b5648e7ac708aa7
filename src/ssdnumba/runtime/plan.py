"""What a call will do, as `explain` shows it."""

from dataclasses import dataclass, field
from typing import Any

from ssdnumba.dsl.language import Kernel
from ssdnumba.runtime.launches import AnyLaunch, HostCall, Launch
from ssdnumba.spec.op_spec import Results


@dataclass(frozen=True)
class Plan:
    """Print it to see the backend and why, each kernel, the workspace and any copy."""

    backend: str
    reason: str
    launches: tuple[AnyLaunch, ...] = ()
    workspace_bytes: int = 0
    results: Results = field(default_factory=dict)  # the tensors that the call allocates
    problem: Any = None  # the operation's sizes and options
    host_calls: tuple[HostCall, ...] = ()  # in place of the launches, for tensors on the CPU
    alternatives: tuple[Kernel, ...] = ()  # what the planner may pick at other lengths

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches if isinstance(launch, Launch)]

    def __str__(self) -> str:
        lines = [f"  {launch}" for launch in self.launches]
        return "\n".join([f"backend {self.backend}: {self.reason}", *lines, f"  workspace: {self.workspace_bytes} B"])
