"""Says whether an adapter would work here. `ssdnumba info` runs it in a process of its own for each."""

import importlib
import sys
import warnings


def _try(name: str) -> str:
    adapter = importlib.import_module(f"ssdnumba_adapters.{name}")
    if name == "vllm":
        return (
            f"the plug-in would change nothing: {found}" if (found := adapter.obstacle()) else "the plug-in would work"
        )
    if name == "torch" and not sys.modules["torch"].cuda.is_available():
        return "the adapter works, but this torch sees no GPU"
    if not hasattr(adapter, "enable"):
        return "the adapter works"
    with warnings.catch_warnings(record=True, action="always") as caught:
        adapter.enable()
    adapter.disable()
    exceptions = [str(each.message) for each in caught if "ssdnumba" in str(each.message)]
    return "\n".join(["enable() works in part:", *exceptions]) if exceptions else "enable() works"


def verdict_on(name: str) -> str:
    try:
        return _try(name)
    except Exception as error:  # a framework that does not fit its environment may raise anything
        return f"the adapter fails: {type(error).__name__}: {error}"


if __name__ == "__main__":
    print("\0", verdict_on(sys.argv[1]), sep="")  # frameworks print too
