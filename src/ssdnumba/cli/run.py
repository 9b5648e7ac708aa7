"""Run the scan on seeded inputs, verify it against the reference, and time it."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from ssdnumba import reference
from ssdnumba.accuracy import BOUNDS, ORDINARY_OUTPUTS, output_bounds, worst_error, worst_share
from ssdnumba.cli import devices
from ssdnumba.cli.flags import DTYPES, positive
from ssdnumba.dtypes import FLOAT32
from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.introspection import explain
from ssdnumba.ops.scan.api import ssd, ssd_chunked
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.samples import Sample, cutlass_inputs, mamba_inputs
from ssdnumba.spec.options import BACKENDS

CUTLASS_CHUNK = 128

Scan = Callable[..., tuple[Any, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, default, meaning in (
        ("--G", 2, "groups"),
        ("--B", 3, "batch"),
        ("--E", 2, "expansion: there are E x H heads"),
        ("--H", 2, "heads before expansion"),
        ("--seqlen", 1024, "tokens"),
        ("--headdim", 64, "channels in a head"),
        ("--dstate", 128, "width of the state"),
        ("--iterations", 1, "timed calls"),
    ):
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default {default})")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default bfloat16")
    parser.add_argument(
        "--layout", choices=("tokens", "chunked"), default="tokens", help="run ssd (default) or ssd_chunked"
    )
    parser.add_argument("--backend", choices=BACKENDS, help="default: the best for the GPU if there is one, else cpu")
    parser.add_argument("--z", action="store_true", help="gate the output")
    parser.add_argument("--without_verify", action="store_true", help="skip the comparison with the reference")
    parser.add_argument("--verbose", action="store_true", help="list the tensors too")


def _inputs(flags: argparse.Namespace) -> Sample:
    sizes = flags.E * flags.H, flags.headdim, flags.G, flags.dstate, DTYPES[flags.dtype]
    if flags.layout == "tokens":
        inputs = mamba_inputs(flags.B, flags.seqlen, *sizes)
    elif flags.seqlen % CUTLASS_CHUNK:
        raise ArgumentError(f"--seqlen is {flags.seqlen}; the chunked layout needs a multiple of {CUTLASS_CHUNK}")
    else:
        inputs = cutlass_inputs(flags.B, flags.seqlen // CUTLASS_CHUNK, CUTLASS_CHUNK, *sizes)
    return {name: array for name, array in inputs.items() if name != "z" or flags.z}


def _uses_gpu(backend: str | None) -> bool:
    if backend == "cpu":
        return False
    try:
        gpu_at(devices.DEVICE)
    except PlatformError as error:
        if backend is not None:
            raise
        print(f"running on the CPU: {error}")
        return False
    return True


def _verify(results: tuple[Any, Any], scan: reference.Scan, chunked: bool) -> bool:
    y, state = map(devices.to_numpy, results)
    found = np.moveaxis(y.reshape(*y.shape[:3], -1), -1, 1) if chunked else y, state
    if y.size // state.shape[1] >= ORDINARY_OUTPUTS:
        errors, bound = list(map(worst_error, found, scan.run(), (2, 1))), BOUNDS[y.dtype].outputs
        measure = f"bound {bound:.0e}"
    else:
        errors, bound = list(map(worst_share, found, scan.run(), output_bounds(scan, y.dtype))), 1
        measure = "as a share of each element's bound"
    passed = all(error <= bound for error in errors)
    found_errors = f"error {errors[0]:.1e} in y and {errors[1]:.1e} in the final state ({measure})"
    print(f"{'passed' if passed else 'MISMATCH'}: {found_errors}")
    return passed


def execute(flags: argparse.Namespace) -> int:
    inputs, chunked, on_gpu = _inputs(flags), flags.layout == "chunked", _uses_gpu(flags.backend)
    state_shape = flags.B, flags.E * flags.H, flags.headdim, flags.dstate
    arrays = inputs | {"out": np.full_like(inputs["x"], np.nan), "final_state": np.full(state_shape, np.nan, FLOAT32)}
    tensors: dict[str, Any] = {name: devices.to_gpu(array) if on_gpu else array for name, array in arrays.items()}
    options: dict[str, Any] = {} if chunked else {"dt_softplus": True}
    scan: Scan = ssd_chunked if chunked else ssd
    terms_of: Any = reference.Scan.of_chunks if chunked else reference.Scan.of

    if flags.verbose:
        for name, array in arrays.items():
            print(f"{name}: {array.shape} {array.dtype}")
    print(explain(*[ssd_chunked] * chunked, **tensors, **options, backend=flags.backend))

    def call(stream: int | None) -> tuple[Any, Any]:
        return scan(**tensors, **options, backend=flags.backend, stream=stream)

    results = call(None)
    passed = flags.without_verify or _verify(results, terms_of(**inputs, **options), chunked)
    took = (devices.gpu_microseconds if on_gpu else devices.cpu_microseconds)(call, flags.iterations)
    moved = sum(array.nbytes for array in arrays.values())
    print(f"time {took:.1f} us, bandwidth {moved / took / 1e3:.1f} GB/s ({moved / 1e6:.1f} MB of inputs and outputs)")
    return 0 if passed else 1
