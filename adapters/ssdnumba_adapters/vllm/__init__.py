"""A vLLM plug-in that runs the prefill of `MambaMixer2` on ssdnumba. It does nothing unless `SSDNUMBA_VLLM=1`."""

import importlib
import logging
import os

logger = logging.getLogger("vllm.ssdnumba")  # vLLM shows only its own loggers

OLDEST = (0, 33)


def obstacle() -> str | None:
    """Why the plug-in would change nothing, as far as that is known before a model starts."""
    import vllm

    from ssdnumba_adapters._versions import series_of  # not above: vLLM imports this module unasked

    if series_of(vllm) < OLDEST:
        return f"it needs vLLM {'.'.join(map(str, OLDEST))} or later, and this is {vllm.__version__}"
    try:
        from vllm.model_executor.custom_op import op_registry_oot

        if "MambaMixer2" in op_registry_oot:
            return f"{op_registry_oot['MambaMixer2'].__module__} has already replaced MambaMixer2"
        importlib.import_module("ssdnumba_adapters.vllm.layer")
    except Exception as error:  # a later release may have changed anything
        return f"it does not fit vLLM {vllm.__version__}: {error!r}"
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
