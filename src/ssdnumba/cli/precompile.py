"""Fill the kernel cache for given sizes. It needs no GPU, so it can run while an image is built."""

import argparse
import logging

from rich.progress import track

from ssdnumba.cli.flags import DTYPES, positive
from ssdnumba.errors import ArgumentError
from ssdnumba.introspection import kernels_of_models, read_architecture
from ssdnumba.runtime import cache


def _capability(text: str) -> tuple[int, int]:
    try:
        return read_architecture(text)
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headdim", type=positive, nargs="+", default=[64], help="default 64")
    parser.add_argument("--dstate", type=positive, nargs="+", default=[128], help="default 128")
    parser.add_argument("--width", type=positive, nargs="+", default=[4], help="of the convolution; default 4")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["bfloat16"], help="default bfloat16")
    parser.add_argument("--arch", type=_capability, default="sm_90", help="default sm_90, the H100")
    parser.add_argument("--chunked", action="store_true", help="also the kernels of ssd_chunked")
    parser.add_argument("--mamba3", action="store_true", help="also the kernels of Mamba-3")
    parser.add_argument("--backward", action="store_true", help="also the kernels for training")
    parser.add_argument("--jobs", type=positive, help="processes; default one for each core")


def execute(flags: argparse.Namespace) -> int:
    cache.check_writable()
    kernels = kernels_of_models(
        flags.headdim, flags.dstate, flags.dtype, flags.backward, flags.chunked, flags.arch, flags.width, flags.mamba3
    )
    built = list(
        track(
            cache.cubins_for(kernels, flags.arch, flags.jobs, logging.INFO), "compiling", len(kernels), transient=True
        )
    )
    print(f"{len(built)} kernels are in {cache.directory()}")
    return 0
