"""Saves forward programs, and what they give, with whichever release of ssdnumba is first on the path.

From a checkout of a release: `PYTHONPATH=src:adapters python <this file> <folder>`.
"""

import io
import re
import sys
import zipfile
from pathlib import Path

import torch

import ssdnumba_adapters.torch as adapter
from ssdnumba_adapters import mamba_ssm

SHAPES = {"x": (1, 12, 2, 4), "dt": (1, 12, 2), "A": (2,), "B": (1, 12, 1, 3), "C": (1, 12, 1, 3)}
SHAPES |= {"state": (1, 2, 4, 3), "zxbcdt": (1, 12, 24), "weight": (14, 4), "norm_weight": (8,)}


class Scans(torch.nn.Module):
    def forward(self, x, dt, A, B, C, state, zxbcdt, weight, norm_weight, seq_idx, offsets):
        scan, softplus = (x, dt, A, B, C), {"dt_softplus": True}
        theirs = {"seq_idx": seq_idx, "initial_states": state, "return_final_states": True, **softplus}
        return (
            *adapter.ssd(*scan, D=A, z=x, dt_bias=A, initial_state=state, dt_limit=(0.1, 1.0), **softplus),
            *adapter.ssd(*scan, cu_seqlens=offsets, **softplus),
            *mamba_ssm.mamba_chunk_scan_combined(*scan, 8, **theirs),
            *mamba_ssm.mamba_chunk_scan_combined(*scan, 8, cu_seqlens=offsets, return_varlen_states=True, **theirs),
        )


class Layers(torch.nn.Module):
    def forward(self, x, dt, A, B, C, state, zxbcdt, weight, norm_weight, seq_idx, offsets):
        xBC = zxbcdt[..., 8:22]
        return (
            *adapter.conv1d(xBC, weight, activation="silu", cu_seqlens=offsets),
            adapter.rmsnorm(x.flatten(2), norm_weight, z=zxbcdt[..., :8]),
            *adapter.mixer(zxbcdt, weight, None, A, headdim=4, norm_weight=norm_weight, initial_state=state),
            mamba_ssm.causal_conv1d_fn(xBC.mT, weight, seq_idx=seq_idx, activation="silu"),
            *mamba_ssm.mamba_split_conv1d_scan_combined(
                zxbcdt, weight, None, A, A, A, 8, state, seq_idx, return_final_states=True, headdim=4
            ),
            *mamba_ssm.mamba_split_conv1d_scan_combined(
                zxbcdt, weight, None, A, A, A, 8, seq_idx=seq_idx - 2 * (seq_idx == 1), rmsnorm_weight=norm_weight,
                return_final_states=True, headdim=4,
            ),
        )  # fmt: skip


class Steps(torch.nn.Module):
    def forward(self, x, dt, A, B, C, state, zxbcdt, weight, norm_weight, seq_idx, offsets):
        pool, rows = torch.cat([state, state]), offsets[:1] + 1
        y, _ = adapter.ssd(x, dt, A, B, C, dt_softplus=True, initial_state=pool, final_state=pool, state_indices=rows)
        results = [y, adapter.ssd_step(pool, x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], state_indices=rows)]
        if hasattr(adapter, "mixer_step"):
            windows = zxbcdt.new_zeros(2, 14, 3)
            results += [
                adapter.conv1d_step(windows, zxbcdt[:, 0, 8:22], weight, state_indices=rows),
                adapter.mixer_step(windows, pool, zxbcdt[:, 1], weight, None, A, headdim=4, state_indices=rows),
            ]
        return *results, pool


def without_source(saved):
    """Both formats record the files and lines of the calls, which differ between machines."""
    cleaned = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(cleaned, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(
                    name, re.sub(rb'"stack_trace": "(\\.|[^"\\])*"', b'"stack_trace": ""', source.read(name))
                )
    return cleaned.getvalue()


def main(folder):
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    tensors["A"] = -tensors["A"].abs() / 4
    inputs = (*tensors.values(), torch.tensor([[0] * 5 + [1] * 3 + [2] * 4]), torch.tensor([0, 5, 8, 12]))
    folder.mkdir(exist_ok=True)
    results = {}
    for module in (Scans(), Steps(), *([Layers()] if hasattr(adapter, "mixer") else [])):
        name = type(module).__name__.lower()
        results[name] = module(*inputs)
        torch.export.save(torch.export.export(module, inputs), exported := io.BytesIO())
        torch.jit.save(torch.jit.trace(module, inputs), traced := io.BytesIO())
        (folder / f"{name}.pt2").write_bytes(without_source(exported))
        (folder / f"{name}.jit").write_bytes(without_source(traced))
    torch.save({"inputs": inputs, "results": results}, folder / "calls.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
