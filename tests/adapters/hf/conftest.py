import pytest
import torch

from ssdnumba_adapters import transformers as adapter


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    adapter.disable()
