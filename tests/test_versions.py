"""A version that is too old is refused by name."""

import importlib
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from ssdnumba import PlatformError
from ssdnumba.dsl import compiler
from ssdnumba_adapters._versions import OLDEST

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(("name", "version"), [("torch", "2.8.0+cu128"), ("jax", "0.9.2"), ("transformers", "4.57.1")])
def test_an_old_framework(name, version, monkeypatch):
    importlib.import_module(f"ssdnumba_adapters.{name}")
    monkeypatch.setattr(importlib.import_module(name), "__version__", version)
    with mock.patch.dict(sys.modules), pytest.raises(PlatformError, match=f"^{name} {version[:3]}.* is too old"):
        for module in [module for module in sys.modules if module.startswith(f"ssdnumba_adapters.{name}")]:
            del sys.modules[module]
        importlib.import_module(f"ssdnumba_adapters.{name}").enable()  # torch's and JAX's fail on import


@pytest.mark.parametrize("name", OLDEST)
def test_the_limit_is_that_of_the_extra(name):
    assert any(pin.startswith("{}>={}.{}".format(name, *OLDEST[name])) for pin in EXTRAS[name])


@pytest.mark.compiler
def test_an_old_nvjitlink(monkeypatch):
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", lambda: (12, 4))
    with pytest.raises(PlatformError, match=r"^nvJitLink 12\.4 is too old"):
        compiler.require_tools()
