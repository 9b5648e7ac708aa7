"""A vLLM plug-in that runs the prefill of `MambaMixer2` on ssdnumba. It does nothing unless `SSDNUMBA_VLLM=1`."""

import hashlib
import inspect
import logging
import os

logger = logging.getLogger("vllm.ssdnumba")  # vLLM shows only its own loggers

# The series whose layer was read and tested, with a digest of the method that the plug-in replaces.
KNOWN = {"0.33": "1781d122abea2ca1"}


def obstacle() -> str | None:
    """Why the plug-in would change nothing, if so."""
    import vllm

    series = ".".join(vllm.__version__.split(".")[:2])
    if series not in KNOWN:
        return f"it knows vLLM {', '.join(KNOWN)}, and this is {vllm.__version__}"
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    if "MambaMixer2" in op_registry_oot:
        return f"{op_registry_oot['MambaMixer2'].__module__} has already replaced MambaMixer2"
    if hashlib.sha256(inspect.getsource(MambaMixer2.conv_ssm_forward).encode()).hexdigest()[:16] != KNOWN[series]:
        return f"MambaMixer2.conv_ssm_forward is not that of vLLM {series}"
    return None


def register() -> None:
    """The entry point, which vLLM calls in every worker."""
    if os.environ.get("SSDNUMBA_VLLM") != "1":
        return
    if reason := obstacle():
        logger.warning("ssdnumba changes nothing: %s", reason)
        return
    from ssdnumba_adapters.vllm.layer import MambaMixer2, PrefillOnSsdnumba

    MambaMixer2.register_oot(PrefillOnSsdnumba)
    logger.info("MambaMixer2 runs its prefill on ssdnumba")
