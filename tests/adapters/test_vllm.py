"""When the plug-in stays out of the way. These need no vLLM."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

from ssdnumba_adapters import vllm as plugin


def test_vllm_finds_it():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ssdnumba")
    assert entry.load() is plugin.register


@pytest.mark.parametrize("value", ["", "0"])
def test_it_imports_nothing_unless_it_is_asked_for(value, monkeypatch, caplog):
    monkeypatch.setenv("SSDNUMBA_VLLM", value)
    monkeypatch.setitem(sys.modules, "vllm", None)  # importing it would raise
    plugin.register()
    assert not caplog.records


class ChangedLayer:
    """Not what vLLM has."""


@pytest.mark.parametrize(
    ("version", "replaced", "reason"),
    [
        ("0.32.1", {}, "it needs vLLM 0.33 or later, and this is 0.32.1"),
        ("1.0.0rc1", {}, "it does not fit vLLM 1.0.0rc1: ModuleNotFoundError"),
        ("0.33.0", {"MambaMixer2": ChangedLayer}, "test_vllm has already replaced"),
    ],
)
def test_on_a_vllm_that_it_does_not_fit_it_says_so(version, replaced, reason, monkeypatch, caplog):
    registry = dict(replaced)
    for name, members in {
        "vllm": {"__version__": version},
        "vllm.model_executor.custom_op": {"op_registry_oot": registry},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    monkeypatch.setitem(sys.modules, "ssdnumba_adapters.vllm.layer", None)  # importing it raises
    monkeypatch.setenv("SSDNUMBA_VLLM", "1")
    monkeypatch.setattr(plugin.logger, "handlers", [caplog.handler])
    plugin.register()
    assert reason in caplog.text
    assert registry == replaced
