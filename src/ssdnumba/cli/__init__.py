"""The `ssdnumba` command."""

import argparse
import sys
from collections.abc import Sequence

from ssdnumba import __version__
from ssdnumba.cli import info, precompile, run
from ssdnumba.errors import SSDError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ssdnumba", description="Mamba-2's kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("run", run), ("info", info), ("precompile", precompile)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.execute(parsed))
    except (SSDError, MemoryError) as error:
        print(f"ssdnumba: {error}", file=sys.stderr)
        return 2
