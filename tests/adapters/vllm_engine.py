"""Runs requests through a real engine, with each layer's prefills computed both ways. `test_vllm_engine` starts it."""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from vllm.forward_context import create_forward_context, get_forward_context, override_forward_context

import ssdnumba
from benchmarks.engine import Engine, Worker
from ssdnumba.runtime import loader

BUDGET = 2048  # tokens in a step


def worst_gap(before, theirs, ours):
    """Relative, for the worst token or page, over what either way has changed. A page may hold NaN elsewhere."""
    before, theirs, ours = (each.flatten(1) for each in (before, theirs, ours))
    bits = torch.int16 if before.itemsize == 2 else torch.int32
    changed = (theirs.view(bits) != before.view(bits)) | (ours.view(bits) != before.view(bits))
    theirs, ours = (torch.where(changed, each, 0).double() for each in (theirs, ours))
    gaps = (theirs - ours).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)
    return gaps.nan_to_num(1e9).max().item()


def without_initial_states():
    from ssdnumba_adapters.vllm import prefill

    def forgetful(metadata, right=prefill.sequences_of):
        sequences = right(metadata)
        return sequences | {"initial_state_indices": torch.full_like(sequences["state_indices"], -1)}

    return mock.patch.object(prefill, "sequences_of", forgetful)


class BothWays(Worker):
    def start_comparing(self, forgets):
        from ssdnumba_adapters.vllm.layer import MambaMixer2, PrefillOnSsdnumba

        ways = MambaMixer2.conv_ssm_forward, PrefillOnSsdnumba.conv_ssm_forward
        self.gaps, self.seen, self.kernels_before = Counter(), Counter(), set(loader.loaded)

        def both(layer, projected_states, output):
            metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
            if metadata is None or not metadata.num_prefills:
                return ways[1](layer, projected_states, output)
            written = [output.zero_()[: metadata.num_decode_tokens + metadata.num_prefill_tokens]]
            written += [pages[1:] for pages in layer.kv_cache]  # all but the null block
            before, results = [each.clone() for each in written], []
            for way in ways:
                for tensor, saved in zip(written, before, strict=True):
                    tensor.copy_(saved)
                way(layer, projected_states.clone(), output)
                results.append([each.clone() for each in written])
            for place, tensors in enumerate(zip(before, *results, strict=True)):
                name = ("y", "conv state", "state", "rings")[min(place, 3)]
                self.gaps[name] = max(self.gaps[name], worst_gap(*tensors))
            self.seen.update(
                ragged=metadata.num_prefills > 2, chunked=metadata.prep_initial_states, mixed=metadata.num_decodes > 0,
                checkpoints=metadata.checkpoint_meta is not None,
                drafts=metadata.num_decode_tokens > metadata.num_decodes,
            )  # fmt: skip
            return None

        def norm(x, weight, right=ssdnumba.rmsnorm, **options):
            y, theirs = (
                right(x, weight, **options),
                next(m.norm for m in self.mixers() if m.norm.weight.data_ptr() == weight.data_ptr()),
            )
            want = theirs.forward_native(x, options["z"])
            self.gaps["norm"] = max(self.gaps["norm"], worst_gap(torch.zeros_like(y), want, y))
            return y

        self.patches = [
            mock.patch.object(PrefillOnSsdnumba, "conv_ssm_forward", both),
            mock.patch.object(ssdnumba, "rmsnorm", norm),
        ]
        self.patches += [without_initial_states()] * forgets
        for patch in self.patches:
            patch.start()

    def stop_comparing(self):
        for patch in self.patches:
            patch.stop()
        later = [repr(kernel) for kernel, _ in loader.loaded.keys() - self.kernels_before]
        seen = [name for name, count in self.seen.items() if count]
        return {"gaps": dict(self.gaps), "seen": seen, "kernels": len(self.kernels_before), "built later": later}

    @torch.inference_mode()
    def check_of_a_forgetful_layer(self):
        from ssdnumba_adapters.vllm import self_check

        with without_initial_states(), override_forward_context(create_forward_context(None, self.vllm_config)):
            return self_check.difference(self.mixers()[0], self.vllm_config, torch.bfloat16)


def serve(engine, forgets):
    """The mixed batch has decodes, or drafts, beside the chunks of its later prompts."""
    engine.in_worker("start_comparing", forgets)
    for lengths in (1, 2, 3, 63, 129, 700, 1100), (BUDGET + 5,), (400, 500, 2000, 2046, 2300, 4000):
        engine.generate([engine.prompt(length) for length in lengths], 20)
    prefix = engine.prompt(1800)
    engine.generate([prefix + engine.prompt(7)], 2)
    hits = engine.generate([prefix + engine.prompt(length) for length in (4, 9)], 2)
    found = engine.in_worker("stop_comparing")
    found["seen"] += ["prefix hits"] * any(hit.num_cached_tokens for hit in hits)
    return found


def main(options, result):
    sizes = {"max_model_len": 8192, "max_num_seqs": 8, "max_num_batched_tokens": BUDGET}
    compilation = {"cudagraph_capture_sizes": [4, 32]}
    engine = Engine(
        "small-hybrid", BothWays, **sizes, kv_cache_memory_bytes=256 << 20, compilation_config=compilation, **options
    )
    found = {"parts": engine.in_worker("parts_on_ssdnumba"), "right": serve(engine, forgets=False)}
    found |= {"forgetful": serve(engine, forgets=True), "check": engine.in_worker("check_of_a_forgetful_layer")}
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
