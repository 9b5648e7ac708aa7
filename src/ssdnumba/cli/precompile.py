"""Fill the kernel cache for given sizes. It needs no GPU, so it can run while an image is built."""

import argparse
import itertools
import re

from rich.progress import track

from ssdnumba.cli.flags import DTYPES, positive
from ssdnumba.plan.variants import variants_for
from ssdnumba.runtime import cache
from ssdnumba.runtime.driver import OLDEST_CAPABILITY


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"sm_(\d+)(\d)a?", text)
    if not match or (capability := (int(match[1]), int(match[2]))) < OLDEST_CAPABILITY:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture from sm_80 on, such as sm_90")
    return capability


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headdim", type=positive, nargs="+", default=[64], help="default 64")
    parser.add_argument("--dstate", type=positive, nargs="+", default=[128], help="default 128")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["bfloat16"], help="default bfloat16")
    parser.add_argument("--arch", type=_capability, default="sm_90", help="default sm_90, the H100")
    parser.add_argument("--chunked", action="store_true", help="also the kernels of ssd_chunked")
    parser.add_argument("--backward", action="store_true", help="also the kernels for training")
    parser.add_argument("--jobs", type=positive, help="processes; default one for each core")


def execute(flags: argparse.Namespace) -> int:
    cache.check_writable()
    sizes = itertools.product(flags.dtype, flags.headdim, flags.dstate)
    variants = {
        variant
        for dtype, headdim, dstate in sizes
        for variant in variants_for(DTYPES[dtype], headdim, dstate, flags.arch, flags.chunked, flags.backward)
    }
    built = list(track(cache.fill(variants, flags.arch, flags.jobs), "compiling", total=len(variants), transient=True))
    print(f"{len(built)} kernels are in {cache.directory()}")
    return 0
