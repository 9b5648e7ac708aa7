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
    def conv_ssm_forward(self):
        """Not what vLLM has."""


@pytest.mark.parametrize(
    ("version", "replaced", "reason"),
    [
        ("0.99.1", {}, "and this is 0.99.1"),
        ("0.33.0", {}, "conv_ssm_forward is not that of vLLM 0.33"),
        ("0.33.0", {"MambaMixer2": ChangedLayer}, "test_vllm has already replaced"),
    ],
)
def test_on_a_vllm_that_it_does_not_know_it_says_so(version, replaced, reason, monkeypatch, caplog):
    registry = dict(replaced)
    for name, members in {
        "vllm": {"__version__": version},
        "vllm.model_executor.custom_op": {"op_registry_oot": registry},
        "vllm.model_executor.layers.mamba.mamba_mixer2": {"MambaMixer2": ChangedLayer},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    monkeypatch.setenv("SSDNUMBA_VLLM", "1")
    monkeypatch.setattr(plugin.logger, "handlers", [caplog.handler])
    plugin.register()
    assert reason in caplog.text
    assert registry == replaced
