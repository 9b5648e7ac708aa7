"""Processes that end while the GPU still runs their last call."""

import subprocess
import sys

import pytest

START = """
import torch
import ssdnumba

x, B, C = (torch.ones(8, 4096, *shape, device="cuda").bfloat16() for shape in [(8, 64), (1, 128), (1, 128)])
dt, A = torch.ones(8, 4096, 8, device="cuda"), -torch.ones(8, device="cuda")
"""
LAST_CALLS = {
    "forward": "from ssdnumba_adapters.torch import ssd; y = ssd(x, dt, A, B, C)",
    "backward": "from ssdnumba_adapters.torch import ssd; ssd(x.requires_grad_(), dt, A, B, C)[0].sum().backward()",
    "foreign": """
class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

ssdnumba.ssd(*(Foreign(each.clone()) for each in (x, dt, A, B, C)))
""",
}
EACH = 67


@pytest.mark.gpu
@pytest.mark.parametrize("repeat", range(EACH))
@pytest.mark.parametrize("last_call", LAST_CALLS)
def test_it_exits_cleanly(last_call, repeat):
    result = subprocess.run([sys.executable, "-c", START + LAST_CALLS[last_call]], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
