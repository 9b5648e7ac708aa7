"""Whether anyone has changed what calling a torch module does."""

from typing import Any

import torch
from torch.nn.modules import module as every_module


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(module: Any, kind: type[torch.nn.Module]) -> bool:
    """Whether calling it runs `kind.forward`, and nothing else."""
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
