"""The plug-in under vLLM's real engine, with its compiler and its CUDA graphs: `make test-vllm` on a GPU."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

BOUND = 0.03  # for the worst token or page, between two ways that both round to bfloat16
DRAFTS = {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
}
CACHED, EVERY_ENGINE = {"checkpoints", "prefix hits"}, {"ragged", "chunked", "mixed"}
# The engine's options, and what else its batches must have had.
ENGINES = {
    "several processes": ({"enable_prefix_caching": True}, CACHED),
    "drafts": (DRAFTS | {"enable_prefix_caching": False}, {"drafts"}),
    "ReplaySSM": ({"use_replayssm": True, "enable_prefix_caching": True}, {"prefix hits"}),
    "ReplaySSM and drafts": (DRAFTS | {"use_replayssm": True, "enable_prefix_caching": False}, {"drafts"}),
}


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ENGINES)
def test_each_layer_both_ways(name, tmp_path):
    (options, batches), result = ENGINES[name], tmp_path / "result.json"
    environment = {"SSDNUMBA_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(name == "several processes"))}
    if "use_replayssm" in options and importlib.metadata.version("vllm").startswith("0.33."):
        if "speculative_config" in options:
            pytest.skip("on vLLM 0.33 that takes FlashInfer's ReplaySSM, beside which the plug-in steps aside")
        environment["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    command = sys.executable, "-m", "tests.adapters.vllm_engine", json.dumps(options), result
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, check=True)
    found = json.loads(result.read_text())
    print(found)
    right, forgetful = found["right"], found["forgetful"]
    assert found["parts"] == [[True, True]] * 3
    assert set(right["seen"]) >= EVERY_ENGINE | batches
    assert all(0 < right["gaps"][part] <= BOUND for part in ("y", "state", "norm"))
    assert right["gaps"]["conv state"] == right["gaps"].get("rings", 0) == 0
    assert right["kernels"] <= 10 and not right["built later"]
    assert min(forgetful["gaps"]["y"], forgetful["gaps"]["state"]) > 3 * BOUND
    assert "differ in the convolution's state, the state, the output" in found["check"]
