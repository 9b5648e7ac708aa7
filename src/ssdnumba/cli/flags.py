"""Flags and flag types that several commands take."""

import argparse

from ssdnumba.dtypes import GPU_FLOATS

DTYPES = {dtype.name: dtype for dtype in GPU_FLOATS}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
