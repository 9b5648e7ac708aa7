"""Makes the Mamba-2 layers of `transformers` use ssdnumba, whether a model is made before or after `enable()`.

A layer gets a `forward` that makes one call of ours. Where that is not known to be the same function, the layer's own
code runs. It looks up its convolution, scan and step among its module's globals at every call, so those are rebound
too. The stack of layers finds a call's documents, and keeps them apart. The blocks' norms take in the casts and the
residual sums before them.
"""

import importlib
import warnings

from ssdnumba import PlatformError
from ssdnumba_adapters._patches import Patcher, Patches
from ssdnumba_adapters._versions import require_supported
from ssdnumba_adapters.transformers.families import FAMILIES
from ssdnumba_adapters.transformers.models import cache_patches, model_patches
from ssdnumba_adapters.transformers.report import Report, report
from ssdnumba_adapters.transformers.self_check import ENABLED, support_for

__all__ = ["Report", "disable", "enable", "report"]

_patcher = Patcher()


def enable() -> None:
    """For Mamba2, Bamba, GraniteMoeHybrid, FalconH1, Zamba2 and NemotronH. `report` says what it did for a model.

    Each family is first checked on a tiny layer. One that fails keeps its own code, with a warning. If all do,
    that is an error.
    """
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise PlatformError(f'{error}; install transformers with: pip install "ssdnumba[transformers]"') from error
    require_supported(transformers)
    if ENABLED:
        return
    _patcher.restore()
    patches: Patches = cache_patches()
    supports, problems = [], []
    for family in FAMILIES:
        try:
            support = support_for(family)
            patches |= support.layer_patches() | support.norm_patches() | model_patches(support)
        except (ImportError, AttributeError) as error:
            problems.append(f"{family.prefix} runs without ssdnumba, and its packed documents may mix: {error}")
            continue
        supports.append(support)
        if support.obstacle:
            problems.append(f"the layers of {family.prefix} run their own code: {support.obstacle}")
    problems = [f"ssdnumba, on transformers {transformers.__version__}: {problem}" for problem in problems]
    if not any(support.functions for support in supports):
        raise PlatformError("\n".join(problems))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    _patcher.apply(patches)
    ENABLED.update({support.family.name: support for support in supports})


def disable() -> None:
    """Put back what `enable()` replaced."""
    ENABLED.clear()
    _patcher.restore()
