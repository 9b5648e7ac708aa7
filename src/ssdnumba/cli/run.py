"""Run an operation on seeded inputs, verify it against the reference, and time it."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ssdnumba import reference
from ssdnumba.accuracy import BOUNDS, MIXER_BOUNDS, ORDINARY_OUTPUTS, output_bounds, worst_error, worst_share
from ssdnumba.cli import devices
from ssdnumba.cli.flags import DTYPES, positive
from ssdnumba.dtypes import FLOAT32
from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.introspection import explain
from ssdnumba.ops.conv1d.api import conv1d
from ssdnumba.ops.mixer.api import mixer
from ssdnumba.ops.rmsnorm.api import rmsnorm
from ssdnumba.ops.scan.api import ssd, ssd_chunked
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.samples import Sample, cutlass_inputs, mamba_inputs, mixer_inputs
from ssdnumba.spec.options import BACKENDS

CUTLASS_CHUNK = 128
LAYER_OPERATIONS: dict[str, Any] = {"conv1d": conv1d, "rmsnorm": rmsnorm, "mixer": mixer}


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
    parser.add_argument("--operation", choices=("ssd", *LAYER_OPERATIONS), default="ssd", help="default ssd")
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


class Job(NamedTuple):
    function: Callable[..., Any]
    arrays: Sample  # the results' buffers too
    options: dict[str, Any]
    verify: Callable[[Any], bool]


def _scan_job(flags: argparse.Namespace) -> Job:
    inputs, chunked = _inputs(flags), flags.layout == "chunked"
    state_shape = flags.B, flags.E * flags.H, flags.headdim, flags.dstate
    arrays = inputs | {"out": np.full_like(inputs["x"], np.nan), "final_state": np.full(state_shape, np.nan, FLOAT32)}
    options: dict[str, Any] = {} if chunked else {"dt_softplus": True}
    terms_of: Any = reference.Scan.of_chunks if chunked else reference.Scan.of
    return Job(
        ssd_chunked if chunked else ssd,
        arrays,
        options,
        lambda found: _verify(found, terms_of(**inputs, **options), chunked),
    )


def _layer_job(flags: argparse.Namespace) -> Job:
    """The convolution and the norm get their parts of the mixer's inputs."""
    if flags.layout == "chunked":
        raise ArgumentError(f"--layout is chunked, which {flags.operation} does not have")
    nheads, dtype = flags.E * flags.H, DTYPES[flags.dtype]
    inputs = mixer_inputs(flags.B, flags.seqlen, nheads, flags.headdim, flags.G, flags.dstate, dtype)
    z, xBC, _ = np.split(inputs["zxbcdt"], [nheads * flags.headdim, -nheads], -1)
    options: dict[str, Any] = {"headdim": flags.headdim, "ngroups": flags.G}
    bound = MIXER_BOUNDS[dtype].outputs if flags.operation == "mixer" else BOUNDS[dtype].outputs
    if flags.operation == "conv1d":
        inputs, options = (
            {"x": xBC.copy(), "weight": inputs["conv_weight"], "bias": inputs["conv_bias"]},
            {"activation": "silu"},
        )
    if flags.operation == "rmsnorm":
        inputs = {"x": xBC[..., : z.shape[2]].copy(), "weight": inputs["norm_weight"]} | (
            {"z": z.copy()} if flags.z else {}
        )
        options = {"group_size": z.shape[2] // flags.G}

    def verify(found: Any) -> bool:
        pair = found, getattr(reference, flags.operation)(**inputs, **options)
        y, want = (each[0] if isinstance(each, tuple) else each for each in pair)
        error = worst_error(devices.to_numpy(y), want, None)
        print(f"{'passed' if error <= bound else 'MISMATCH'}: error {error:.1e} in y (bound {bound:.0e})")
        return error <= bound

    return Job(
        LAYER_OPERATIONS[flags.operation], inputs | {"out": np.full_like(inputs.get("x", z), np.nan)}, options, verify
    )


def execute(flags: argparse.Namespace) -> int:
    function, arrays, options, verify = (_scan_job if flags.operation == "ssd" else _layer_job)(flags)
    on_gpu = _uses_gpu(flags.backend)
    tensors: dict[str, Any] = {name: devices.to_gpu(array) if on_gpu else array for name, array in arrays.items()}
    if flags.verbose:
        for name, array in arrays.items():
            print(f"{name}: {array.shape} {array.dtype}")
    print(explain(function, **tensors, **options, backend=flags.backend))

    def call(stream: int | None) -> Any:
        return function(**tensors, **options, backend=flags.backend, stream=stream)

    results = call(None)
    passed = flags.without_verify or verify(results)
    took = (devices.gpu_microseconds if on_gpu else devices.cpu_microseconds)(call, flags.iterations)
    moved = sum(array.nbytes for array in arrays.values())
    print(f"time {took:.1f} us, bandwidth {moved / took / 1e3:.1f} GB/s ({moved / 1e6:.1f} MB of inputs and outputs)")
    return 0 if passed else 1
